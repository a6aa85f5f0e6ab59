import asyncio
import json
import sys

from hp_sampling import Call, Toolbox


def divide(a: float, b: int = 1) -> dict:
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return {"é": a / b}


async def greet() -> str:
    """Say hello."""
    await asyncio.sleep(0)
    return "hello"


async def leave() -> None:
    """Exit."""
    sys.exit(3)


TOOLBOX = Toolbox([divide, greet, leave])


def test_hints_and_docstrings_give_the_schemas():
    parameters = TOOLBOX.schemas[0]["function"]["parameters"]
    assert parameters["required"] == ["a"]
    assert parameters["properties"]["b"] == {"type": "integer", "description": "The divisor."}


def test_a_call_gives_its_result_or_an_error_that_the_model_can_read():
    run = TOOLBOX.run
    assert (run(Call("divide", {"b": 2, "a": 1})), run(Call("greet", {}))) == ('{"é": 0.5}', "hello")
    for call, words in [
        (Call("divide", {"a": 1, "b": 0}), "ZeroDivisionError"),
        (Call("divide", {"a": 1, "b": True}), "b must be of type integer"),
        (Call("divide", {"a": 1, "c": 1}), "'c'"),
        (Call("add", {}), "divide, greet"),
        (Call("leave", {}), "SystemExit"),
    ]:
        assert words in json.loads(run(call))["error"]
