"""Running a chat template in Jinja's sandbox, within a budget of steps and characters.

Loops and macros count their steps, and all that makes text or lists counts their size. Every such check takes the
rendering's context, which also keeps Jinja from working out the value while it compiles.
"""

import itertools
import json
import math
import re
import time
import types
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from operator import length_hint
from typing import Any

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes
from jinja2.runtime import Context

from jtrain.errors import UserError, first_line

MOST_SOURCE_CHARACTERS = 1 << 22

_MOST_SOURCE_TOKENS = 100_000
_MOST_STEPS = 1_000_000
_MOST_CHARACTERS = 1 << 22
"""In all the values of one rendering. A longer conversation raises both of these limits."""
_MOST_IN_ONE_VALUE = 1 << 28
_MOST_BITS = 4096

_SECONDS_PER_STEP = 5e-6  # for steps that are few but slow, as in searching a long text
_STEPS_BETWEEN_CLOCKS = 64
_ITEM = 8  # an item of a list counts as so many characters
_COLLECTIONS = (list, tuple, set, KeysView, ValuesView, ItemsView)
_PADDING = frozenset(("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"))
_INTERLEAVING = frozenset(("expandtabs", "translate", "wordwrap", "urlize", "tojson"))
_FORMAT_SPECS = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*]*)|\{[^{}:]*(:[^{}]*\{?)?")
_BUDGET = "the budget"  # no template can spell this variable
_DICT_ATTRIBUTES = frozenset(dir(dict))
_CALL_SITE_OPTIONS = {"_loop_vars", "_block_vars"}  # Jinja adds these to a call, and drops them again
_USUAL_ATTRIBUTES = {
    str: frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip")),
    dict: frozenset(("get", "items")),
    jinja2.runtime.LoopContext: frozenset(("first", "last", "index", "index0")),
}
# These only pick from what is there.
_FREE_FILTERS = frozenset(
    ("length", "count", "default", "d", "first", "last", "items", "map", "select", "reject", "selectattr", "rejectattr")
)


class TemplateLimitError(UserError):
    """The template's fault and not a record's, so nothing may skip it."""

    def __init__(self, excess: str) -> None:
        super().__init__(f"The chat template {excess}. Mend it, or set data.chat_template to another.")


class SandboxedTemplate:
    """A compiled template whose every rendering has a budget."""

    def __init__(self, source: str) -> None:
        environment = _Sandbox()
        self._length = len(source)
        if self._length > MOST_SOURCE_CHARACTERS:
            raise TemplateLimitError(f"is longer than the limit of {MOST_SOURCE_CHARACTERS:,} characters")
        try:
            if any(itertools.islice(environment.lex(source), _MOST_SOURCE_TOKENS, None)):
                raise TemplateLimitError(
                    f"is longer than the limit of {_MOST_SOURCE_TOKENS:,} words and signs of Jinja"
                )
            counting = _Counting().visit(environment.parse(source))
            self._template = environment.from_string(counting.set_environment(environment))
            self.tree = environment.parse(source)
            self.names: set[str] = jinja2.meta.find_undeclared_variables(self.tree)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Set data.chat_template."
            ) from None
        except TemplateLimitError:
            raise
        except (RecursionError, SyntaxError, MemoryError, ValueError) as error:
            raise TemplateLimitError(f"is past a limit of Python's compiler ({first_line(error)})") from None
        self.globals = environment.globals

    def run(self, variables: dict[str, Any]) -> str:
        """Renders the template. `variables` must include `globals`."""
        template = self._template
        variables[_BUDGET] = _Budget(variables, self._length)
        try:
            # `Template.render` would copy all variables twice more.
            return "".join(template.root_render_func(Context(template.environment, variables, None, template.blocks)))
        except RecursionError:
            raise TemplateLimitError("calls itself more deeply than Python's recursion limit") from None
        finally:
            del variables[_BUDGET]  # a cycle would keep the conversation until the next collection


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """The `tojson` filter of transformers. Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class _Budget:
    """What one rendering has used. The conversation is measured only if the limits for an empty one are reached."""

    _steps = _characters = 0
    _most_steps, _most_characters = _MOST_STEPS, _MOST_CHARACTERS
    _is_raised = False
    _started: float | None = None

    def __init__(self, variables: Mapping[str, Any], source_length: int) -> None:
        self._variables, self._source_length = variables, source_length

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CLOCKS:
            return
        now = time.thread_time()
        if self._started is None:
            self._started = now
        steps = max(self._steps, (now - self._started) / _SECONDS_PER_STEP)
        if steps > self._most_steps:
            self._raise_limits()
        if self._steps > self._most_steps:
            raise TemplateLimitError(f"takes more than the limit of {self._most_steps:,} steps of loops and calls")
        if steps > self._most_steps:
            raise TemplateLimitError(f"runs for more than the limit of {self._most_steps * _SECONDS_PER_STEP:.0f} s")

    def spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            self.require(0)
            self._require_one_value(characters)

    def require(self, characters: int) -> None:
        """Raises unless there is room for a value that is about to be made."""
        if self._characters + characters > self._most_characters:
            self._raise_limits()
        if self._characters + characters > self._most_characters:
            raise TemplateLimitError(f"makes more than the limit of {self._most_characters:,} characters")
        self._require_one_value(characters)

    def _require_one_value(self, characters: int) -> None:
        if characters > _MOST_IN_ONE_VALUE:
            raise TemplateLimitError(f"makes a value of more than the limit of {_MOST_IN_ONE_VALUE:,} characters")

    def size(self, value: Any) -> int:
        """The rough length of `value` as text, or else enough to break the limit."""
        if isinstance(value, str):
            return len(value)
        size = _size(value, self._most_characters)
        if size > self._most_characters and not self._is_raised:
            self._raise_limits()
            return self.size(value)
        return size

    def _raise_limits(self) -> None:
        """Real templates look back from each message, or add each tool to the text so far: work grows as a square."""
        if not self._is_raised:
            size = _size(list(self._variables.values()), _MOST_IN_ONE_VALUE) + self._source_length
            count = sum(map(_count_objects, self._variables.values()))
            self._most_steps += size + 4 * count**2
            self._most_characters += size * (32 + 4 * count)
            self._is_raised = True


def _count_objects(value: Any) -> int:
    """Counts messages, tools, their parameters and their calls."""
    if isinstance(value, dict):
        return 1 + sum(map(_count_objects, value.values()))
    return sum(map(_count_objects, value)) if isinstance(value, list) else 0


def _size(value: Any, most: int) -> int:
    """Stops counting above `most`, because a list that holds another twice can stand for any amount of text."""
    size, pending, most = 0, [value], min(most, _MOST_IN_ONE_VALUE)
    while pending and size <= most:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict):
            size += 2 * _ITEM * len(item)
            pending += [*item, *item.values()]
        elif isinstance(item, _COLLECTIONS):
            size += _ITEM * len(item)
            pending += item
        elif isinstance(item, jinja2.utils.Namespace):
            pending.append(item._Namespace__attrs)
    return size


def _own_size(value: Any) -> int:
    """The size of `value` without what it shares with other values."""
    if isinstance(value, (str, bytes)):
        return len(value)
    return _ITEM * len(value) if isinstance(value, (list, tuple, dict)) else 0


def _require_operation(budget: _Budget, operator: str, left: Any, right: Any) -> None:
    """Requires room for the result of `*`, `**` or `%`."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {"*": left.bit_length() + right.bit_length(), "**": (left.bit_length() - 1) * right}.get(operator, 0)
        if bits > _MOST_BITS:
            raise TemplateLimitError(f"makes a number of more than the limit of {_MOST_BITS:,} bits")
    elif operator == "%":
        _require_call(budget, "format", left, right if isinstance(right, tuple) else [right])
    elif operator == "*" and isinstance(right, int):
        budget.require(budget.size(left) * right)
    elif operator == "*" and isinstance(left, int):
        budget.require(budget.size(right) * left)


def _require_call(budget: _Budget, name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Requires room for the result of the filter, method or function `name`, if it can far exceed its input."""

    def widths(values: Iterable[Any]) -> Iterable[int]:
        return (abs(value) if isinstance(value, int) else budget.size(value) for value in values)

    if name in _PADDING:
        budget.require(_ITEM * sum(widths(arguments)))
    elif name in _INTERLEAVING:
        budget.require(budget.size(subject) * max(widths(arguments), default=0))
    elif name == "indent":
        budget.require((len(str(subject).splitlines()) + 1) * sum(widths(arguments)))
    elif name == "join" and arguments:  # of the items and the separator, either may be the subject
        items, separator = (arguments[0], subject) if isinstance(subject, str | bytes) else (subject, arguments[0])
        budget.require(length_hint(items) * budget.size(separator))
    elif name == "replace" and len(arguments) > 1:
        old, new = arguments[:2]
        count = subject.count(old) if isinstance(subject, bytes) else str(subject).count(str(old))
        budget.require(count * budget.size(new))
    elif name in ("format", "format_map") and isinstance(subject, str | bytes):
        specs = ["".join(groups) for groups in _FORMAT_SPECS.findall(str(subject))]
        padding = sum(int(digits[:20]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec))
        given = sum(spec.count("*") + spec.count("{") for spec in specs) * sum(widths(arguments))
        budget.require(padding + given + len(specs) * max(map(budget.size, arguments), default=0))
    elif name == "generate_lorem_ipsum":
        budget.require(1000 * math.prod(max(width, 1) for width in widths(arguments)))


class _GenerationTags(jinja2.ext.Extension):
    """Lets `{% generation %}` pass. Few templates have it, so turns are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTags])
        self.filters["tojson"] = to_json
        for name in self.filters.keys() - _FREE_FILTERS:
            self.filters[name] = _counted_filter(name, self.filters[name])
        self.filters |= {check.__name__: check for check in (_step, _whole, _made)}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's checks are most of a template's time, and these lookups need none."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _USUAL_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is jinja2.utils.Namespace and not attribute.startswith("_"):  # it has only what the template put there
            value = getattr(obj, attribute, None)
            if value is not None:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        owner = type(function.__self__) if type(function) is types.BuiltinMethodType else None
        if owner and function.__name__ in _USUAL_ATTRIBUTES.get(owner, ()) and options.keys() <= _CALL_SITE_OPTIONS:
            result = function(*arguments)
            return result if owner is dict or type(result) is bool else _made(context, result)
        if function is jinja2.utils.Namespace or isinstance(function, jinja2.runtime.Macro | jinja2.Undefined):
            return context.call(function, *arguments, **options)  # a macro counts for itself
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join":
            arguments = tuple(map(_listed, arguments))
        given = [*arguments, *(value for key, value in options.items() if key not in _CALL_SITE_OPTIONS)]
        _before_call(context.parent[_BUDGET], name, subject, given)
        return _made(context, super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and type(left) is int:
            return left % right
        _require_operation(context.parent[_BUDGET], operator, left, right)
        return _made(context, self.binop_table[operator](left, right))


def _counted_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @jinja2.pass_context
    def counted(context: Context, subject: Any, /, *arguments: Any, **options: Any) -> Any:
        subject = _whole(context, _listed(subject) if name == "join" else subject)
        if arguments or options:
            _before_call(context.parent[_BUDGET], name, subject, [*arguments, *options.values()])
        if wants is None:
            return _made(context, function(subject, *arguments, **options))
        first = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}[wants]
        return _made(context, function(first, subject, *arguments, **options))

    return counted


def _listed(value: Any) -> Any:
    """What `map` gives has no size until it is run."""
    return list(value) if isinstance(value, Iterator) else value


def _before_call(budget: _Budget, name: str, subject: Any, arguments: list[Any]) -> None:
    budget.step()
    budget.spend(sum(map(budget.size, arguments)))
    _require_call(budget, name, subject, arguments)


@jinja2.pass_context
def _step(context: Context, characters: int) -> bool:
    budget = context.parent[_BUDGET]
    budget.step()
    if characters:
        budget.spend(characters)
    return True


@jinja2.pass_context
def _whole(context: Context, value: Any) -> Any:
    """Counts a value with all that it holds, before it may be turned into text."""
    budget = context.parent[_BUDGET]
    budget.spend(len(value) if type(value) is str else budget.size(value))
    return value


@jinja2.pass_context
def _made(context: Context, value: Any) -> Any:
    context.parent[_BUDGET].spend(len(value) if type(value) is str else _own_size(value))
    return value


def _through(check: Callable[..., Any], node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, check.__name__, [], [], None, None, lineno=node.lineno)


def _is_literal(node: nodes.Node) -> bool:
    is_plain = isinstance(node, nodes.Const | nodes.TemplateData | nodes.List | nodes.Tuple | nodes.Dict | nodes.Pair)
    return is_plain and all(map(_is_literal, node.iter_child_nodes()))


def _literal_output(node: nodes.Node) -> int:
    """The characters that one pass through a body may write as they stand in the source."""
    children: list[Any] = list(node.iter_child_nodes())
    if isinstance(node, nodes.Output):
        return sum(len(str(child.as_const())) for child in children if _is_literal(child))
    return sum(_literal_output(child) for child in children if not isinstance(child, nodes.For | nodes.Macro))


class _Counting(jinja2.visitor.NodeTransformer):
    """Puts the checks into a template's tree."""

    def visit(self, node: Any, *_: Any, **__: Any) -> Any:
        if _is_literal(node):
            return node
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [part if _is_literal(part) else _through(_whole, self._sum(part)) for part in node.nodes]
            return _through(_made, node) if isinstance(node, nodes.Concat) else node
        if isinstance(node, nodes.Add):
            return _through(_made, self._sum(node))
        self.generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            step = _through(_step, nodes.Const(_literal_output(node), lineno=node.lineno))
            node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
        if isinstance(node, nodes.For) and node.test:
            node.test = nodes.And(_through(_step, nodes.Const(0)), node.test)
        if isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _through(_whole, node)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through(_made, node) if is_slice else node

    def _sum(self, node: Any, terms: int = 8) -> Any:
        """Leaves the first few `+` of a chain unchecked, for the caller checks their result."""
        if not isinstance(node, nodes.Add) or not terms:
            return self.visit(node)
        node.left, node.right = self._sum(node.left, terms - 1), self.visit(node.right)
        return node
