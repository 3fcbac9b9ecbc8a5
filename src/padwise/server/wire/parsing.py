"""A body's bytes as the object that its route takes, or the first thing that is wrong with them."""

import json
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from padwise.messages.values import MAX_NESTING
from padwise.server.api_error import ApiError
from padwise.server.protocol import TAG, Body
from padwise.server.wire.served_model import ServedModel, ServedTask

AnyBody = TypeVar("AnyBody", bound=Body)

_LONGEST_NAME = 80  # a key can be as long as the body


def parse(model: ServedModel, raw: bytes, kind: type[AnyBody], task: ServedTask | None = None) -> AnyBody:
    try:
        body = kind.model_validate(_json_object(raw))
    except ValidationError as error:
        raise _invalid(error.errors(include_url=False)[0]) from None
    model.require(body.model, task)
    return body


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        given = json.loads(raw)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise ApiError(f"The body is no valid JSON: {reason} at character {error.pos:,}. Repair it.") from None
    except UnicodeDecodeError as error:
        raise ApiError(f"The body is not UTF-8, at byte {error.start:,}. Encode it so.") from None
    except RecursionError:
        raise ApiError(f"The body is nested more than {MAX_NESTING} levels deep. Flatten it.") from None
    except ValueError:  # Python's limit on a number's length
        raise ApiError("The body has a number with thousands of digits. Shorten it.") from None
    if not isinstance(given, dict):
        raise ApiError("The body is JSON, but no object. Send the parameters by name, inside { }.")
    return given


def _invalid(problem: ErrorDetails) -> ApiError:
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]]
    param = "".join(step for step in steps if not step.startswith(f".{TAG}"))[1 : _LONGEST_NAME + 1]
    if problem["type"] == "extra_forbidden":
        return ApiError(f"padwise cannot honour {param}. Leave it out.", param=param, code="unsupported_parameter")
    reason = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    reason = reason.partition(" after validation")[0]
    return ApiError(f"{param or 'The body'}: {reason}.", param=param or None, code="invalid_value")
