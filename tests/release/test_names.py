"""Each name, argument, config key and flag of the first release is still there."""

import inspect
import re
from importlib import import_module

import pytest
from support import jobs
from support.first_release import RECORDED

from cineloom import MODEL, load
from cineloom.utils import registry


def assert_takes(target, names):
    """In their order, for callers that give them by position."""
    taken = [name for name in inspect.signature(target).parameters if name != "self"]
    assert taken[: len(names)] == names, target


@pytest.mark.parametrize(("module", "names"), RECORDED["names"].items())
def test_public_names_import_from_where_they_did(module, names):
    assert [name for name in names if not hasattr(import_module(module), name)] == []


def test_the_registries_import_under_vgens_module_name(work):
    names = [name for name in RECORDED["names"]["cineloom"] if name.isupper()]
    check = f"assert [{', '.join(names)}] == [getattr(cineloom, name) for name in {names}]"
    (work / "old.py").write_text(
        f"import cineloom\nfrom utils.registry_class import *\n{check}\nprint('same')"
    )
    assert "same" in jobs.run("train", "--cfg", "tiny.yaml", "imports=[old.py]", "--dry-run", cwd=work).out


def test_functions_and_tuples_take_the_arguments_that_they_took():
    for place, names in RECORDED["callables"].items():
        module, _, name = place.partition(":")
        assert_takes(getattr(import_module(module), name), names)


def test_registries_and_loaded_models_keep_their_methods(work):
    pipeline = load(work / "exports/fsdp")
    for owner, methods in ((MODEL, RECORDED["registry"]), (pipeline, RECORDED["pipeline"])):
        for name, names in methods.items():
            assert_takes(getattr(owner, name), names)


@pytest.mark.parametrize("kind", RECORDED["arguments"])
def test_built_in_components_keep_their_names_and_arguments(kind):
    components = getattr(registry, kind)
    assert set(RECORDED["arguments"][kind]) - set(components.names()) == set()
    for name, arguments in RECORDED["arguments"][kind].items():
        target = components.target({"type": name})
        taken = inspect.signature(target.__init__ if inspect.isclass(target) else target).parameters
        assert set(arguments) - set(taken) == set(), name


@pytest.mark.parametrize("name", ["conditions", "lora"])
def test_every_config_key_is_accepted(work, name):
    config = work / f"every_key/{name}.yaml"
    config.write_text(config.read_text().replace("/tmp/cineloom-fixtures", str(work)))
    assert "parameters: " in jobs.run("train", "--cfg", config, "--dry-run", cwd=work).out


@pytest.mark.parametrize(("command", "flags"), RECORDED["flags"].items())
def test_every_flag_is_accepted(command, flags):
    assert set(flags) - set(re.findall(r"--[\w-]+", jobs.run(command, "--help").out)) == set()
