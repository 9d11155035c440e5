"""Writes support tickets with their JSON summaries: a task with a checkable answer. The templates are model-written."""

import argparse
import json
import random
from pathlib import Path

NAMES = ["Ana", "Bilal", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena", "Mateo"]
ITEMS = ["lamp", "kettle", "jacket", "monitor", "backpack", "blender", "chair", "router", "tent", "printer"]
PROBLEMS = {
    "late": ["has not arrived", "is two weeks overdue", "is stuck at the depot", "was due on Monday and never came"],
    "damaged": ["came cracked", "arrived in pieces", "has a big dent", "was soaked and ruined in the box"],
    "billing": ["was charged twice", "cost more than listed", "is on my card twice", "has the wrong tax on it"],
    "return": ["is not what I need", "is the wrong colour for us", "should go back to you", "was a gift I do not want"],
}
URGENT = ["I need this fixed today.", "Please hurry!", "This cannot wait.", "It is an emergency."]
CALM = ["No rush.", "Whenever you can.", "Thanks.", "Next week is fine."]
FORMS = [
    "Hi, this is {name}. The {item} from order {order} {problem}. {tone}",
    "Order #{order}: my {item} {problem}. {tone} - {name}",
    "{tone} The {item} {problem}, order number {order}. Regards, {name}",
    "{name} here, customer since {year}. My {item} {problem} (order {order}). {tone}",
]


def ticket(draw: random.Random) -> dict[str, str]:
    order, topic, is_urgent = draw.randrange(1000, 100_000), draw.choice(list(PROBLEMS)), draw.random() < 0.4
    words = {"name": draw.choice(NAMES), "item": draw.choice(ITEMS), "year": draw.randrange(2010, 2025)}
    words |= {"problem": draw.choice(PROBLEMS[topic]), "tone": draw.choice(URGENT if is_urgent else CALM)}
    summary = {"order": order, "topic": topic, "urgent": is_urgent}
    return {"prompt": draw.choice(FORMS).format(order=order, **words), "completion": json.dumps(summary)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--records", type=int, default=400)
    arguments, draw = parser.parse_args(), random.Random(0)
    with arguments.output.open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(ticket(draw)) + "\n" for _ in range(arguments.records))


if __name__ == "__main__":
    main()
