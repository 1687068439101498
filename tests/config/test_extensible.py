import pytest
from pydantic import field_validator, model_validator

from duly.config.extensible import Extensible
from duly.errors import DefinitionError, PluginError


@pytest.fixture
def table():
    """A table, with a list for its plug-ins' subclasses as `table.parts()`."""
    parts = []

    class Table(Extensible):
        size: int = 0

        @classmethod
        def parts(cls):
            return parts

        @model_validator(mode="after")
        def _check_size(self):
            return self

        def hook(self): ...

    return Table


def plug_in(base, module, fields=(), **members):
    members |= dict.fromkeys(fields, 0)
    annotations = dict.fromkeys(fields, int)
    part = type("Part", (base,), {"__module__": module, "__annotations__": annotations, **members})
    base.parts().append(part)
    return part


def test_one_table_has_the_keys_and_synonyms_of_every_plug_in(table):
    one = plug_in(table, "one", ["width"], synonyms={"across": "width"}, hook=lambda self: 1)
    two = plug_in(table, "two", ["height"], synonyms={"up": "height"}, hook=lambda self: 2)
    parsed = table.parse({"width": 3, "height": 4})
    assert (parsed.of(one).width, parsed.of(two).height) == (3, 4)
    for word, key in (("across", "width"), ("up", "height")):
        with pytest.raises(DefinitionError, match=f"Did you mean '{key}'"):
            table.parse({word: 1})


def test_a_plug_in_may_build_on_another(table):
    one = plug_in(table, "one", ["width"])
    two = plug_in(one, "two", ["height"])
    assert table.parse({"width": 3, "height": 4}).of(two).width == 3


@pytest.mark.parametrize(
    "members",
    [
        lambda: {"fields": ["same"]},
        lambda: {"same": model_validator(mode="after")(lambda self: self)},
        lambda: {"same": field_validator("size")(classmethod(lambda cls, value: value))},
        lambda: {"same": property(lambda self: 1)},
    ],
    ids=["key", "model validator", "field validator", "property"],
)
def test_two_plug_ins_that_define_one_name_are_refused(table, members):
    plug_in(table, "one", **members())
    plug_in(table, "two", **members())
    with pytest.raises(PluginError, match="one and two both define `same`"):
        table.parse({})


@pytest.mark.parametrize("members", [{"fields": ["size"]}, {"_check_size": lambda self: self}])
def test_a_plug_in_cannot_replace_a_key_or_a_check_of_the_table(table, members):
    plug_in(table, "one", **members)
    with pytest.raises(PluginError, match="and one both define"):
        table.parse({})


def test_a_subclass_that_no_plug_in_lists_is_named(table):
    class Unlisted(table): ...

    with pytest.raises(PluginError, match=r"No plug-in lists .*Unlisted"):
        table.parse({}).of(Unlisted)
