"""Is `help()` enough? Each public name describes its arguments, and has an example that runs."""

import doctest
import inspect
import pkgutil
import re
import sys

from promised import ARGUMENTS, NAMES

_BEYOND_NAMES = {
    "lightgbm": ["checkrail:register"],
    "nemo": [
        "checkrail.nemo.resolvers:bins",
        "checkrail.nemo.resolvers:batch_sizes",
        "checkrail.nemo.scheduler:PiecewiseLinearScheduler",
    ],
}


class _Quiet(doctest.OutputChecker):
    """LightGBM 4.3 forgets its verbosity under any custom objective."""

    def check_output(self, want, got, optionflags):
        return super().check_output(want, re.sub(r"(?m)^\[LightGBM\].*\n", "", got), optionflags)


def faults(plugin):
    package = f"checkrail.{plugin}"
    paths = [f"{package}:{name}" for name in NAMES.get(package, "").split()]
    if plugin != "nemo":
        paths += [package + target for target in ARGUMENTS.get(plugin, ())]
    found = map(pkgutil.resolve_name, dict.fromkeys(paths + _BEYOND_NAMES.get(plugin, [])))
    return [f"{each.__name__}: {fault}" for each in filter(callable, found) for fault in _of(each)]


def _of(public):
    text = inspect.cleandoc(public.__doc__)
    inherits_arguments = inspect.isclass(public) and "__init__" not in vars(public)
    for argument in () if inherits_arguments else inspect.signature(public).parameters:
        if not re.search(rf"^    \**{argument}: ", text, re.MULTILINE):
            yield f"{argument} is not described"
    name = public.__qualname__.split(".")[0]
    variables = {name: getattr(sys.modules[public.__module__], name)}
    example = doctest.DocTestParser().get_doctest(text, variables, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner(_Quiet()).run(example)
    if failed or not attempted:
        yield "has no example that runs"
