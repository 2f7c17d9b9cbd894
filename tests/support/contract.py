"""What must hold in every environment that has a framework. Each test folder subclasses it."""

import inspect
import json
import pkgutil
from typing import ClassVar

import pytest

from helpers import FRAMEWORK_MODULES, ROOT, cli, python
from promised import ARGUMENTS, PATHS

_LOADED = f"print(sorted(set(sys.modules) & {FRAMEWORK_MODULES}))"


class PluginContract:
    framework: ClassVar[str]
    preload: ClassVar[str]
    """A statement that imports what a training program would."""

    def test_list_knows_that_it_is_installed(self):
        plugins = json.loads(cli("list", self.framework, "--json").stdout)
        assert {plugin["installed"] for plugin in plugins} == {True}

    def test_arguments_and_config_keys_are_the_promised_ones(self):
        for target, promised in ARGUMENTS[self.framework].items():
            found = pkgutil.resolve_name(f"checkrail.{self.framework}{target}")
            if callable(found):
                assert list(inspect.signature(found).parameters) == promised.split()
            else:
                assert set(found) == set(promised.split())

    def test_released_module_paths_lead_to_their_names(self):
        for path in PATHS[self.framework].split():
            assert pkgutil.resolve_name(f"checkrail.{path}").__name__ == path.split(":")[1]

    def test_list_and_help_import_no_framework(self):
        printed = python(f"""
            import sys
            from checkrail.cli import main
            for arguments in (["list"], ["--help"]):
                main(arguments, standalone_mode=False)
            {_LOADED}
        """)
        assert printed.splitlines()[-1] == "[]"

    def test_an_unrelated_hydra_program_imports_and_prints_nothing(self):
        printed = python(f"""
            import sys, hydra

            @hydra.main(version_base=None)
            def main(config):
                {_LOADED}

            main()
        """)
        assert printed == "[]\n"

    @pytest.mark.slow
    def test_nothing_is_assigned_into_the_framework_and_each_help_example_runs(self):
        # One process serves both, as importing a framework takes many seconds.
        printed = python(f"""
            import sys, types
            {self.preload}

            def attributes():
                found = {{}}
                for name, module in list(sys.modules.items()):
                    if name.split(".")[0] in {FRAMEWORK_MODULES}:
                        for key, value in list(vars(module).items()):
                            found[name, key] = value
                            if issubclass(type(value), type):
                                found.update({{(name, key, k): v for k, v in vars(value).items()}})
                return found

            before = attributes()
            import checkrail
            from checkrail.core import discovery
            checkrail.register("{self.framework}")
            checkrail.register("{self.framework}")
            framework = discovery.load(discovery.FRAMEWORKS, "{self.framework}", what="")
            for kind in framework.kinds:
                for entry in discovery.declared(framework.group(kind)).values():
                    entry.load()

            def is_ours(value):
                owner = value if isinstance(value, (type, types.FunctionType)) else type(value)
                return str(owner.__module__).startswith("checkrail")

            print("ours:", [key for key, value in attributes().items() if is_ours(value)])
            code = [key for key, value in before.items() if isinstance(value, types.FunctionType)]
            after = attributes()
            replaced = [key for key in code if after.get(key) is not before[key]]
            print("replaced:", replaced, len(code) > 99)

            import pathlib
            sys.path[:0] = {[str(ROOT / "tests/support"), str(ROOT / "demos")]}
            import docstrings, sample_data
            make = sample_data.speech if "{self.framework}" == "nemo" else sample_data.shapes
            make(pathlib.Path("data"))
            print("faults:", docstrings.faults("{self.framework}"))
        """)
        assert "plugin-skipped" not in printed
        assert "ours: []" in printed
        assert "replaced: [] True" in printed
        assert "faults: []" in printed
