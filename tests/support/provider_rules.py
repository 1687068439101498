"""What the providers answer 400 to, going by their SDKs' types and pydantic-ai's notes on each model.

Each rule yields its reasons. OpenAI's models are known by their names, which have a maker in front
on OpenRouter. Any other server that speaks Chat Completions is held only to the common rules.
"""

import base64
import json
import re
from itertools import groupby, pairwise

from support.provider_formats import parts, sign

_OPENAI = r"gpt-|o\d"
_OPENAI_REASONS = r"gpt-[5-9]|o\d"
_OPENAI_REASONS_UNASKED = r"gpt-5\.[5-9]|gpt-[6-9]"
_NO_TOOLS_WHILE_REASONING = r"gpt-5\.[4-9]|gpt-[6-9]"
_TOOL_NAMES = {"google": r"[A-Za-z_][\w.:-]{0,127}", "anthropic": r"[\w-]{1,128}"}
_LONGEST_REPLIES = {
    "gpt-4o": 16_384,
    "gpt-4-turbo|gpt-3.5|claude-3-haiku": 4096,
    "gpt-4.1": 32_768,
    "claude-(haiku|sonnet|opus)-4-5": 64_000,
    "gpt-[56]|claude-": 128_000,
}
_UNSIGNED = base64.urlsafe_b64encode(b"skip_thought_signature_validator").decode()


def refusal(request):
    """Return why the real provider would refuse the request, or None."""
    own = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "google": _google}
    return next((why for rule in (_common, own[request.api]) for why in rule(request)), None)


def _common(request):
    if not request.messages:
        yield "There are no messages."
    pattern = _TOOL_NAMES.get(request.api, r"[\w-]{1,64}")
    names = [name for name in request.tools if name is not None]
    for index, name in enumerate(names):
        if not re.fullmatch(pattern, name, re.ASCII):
            yield f"tools[{index}].name does not match {pattern}: {name}"
    if len(set(names)) < len(names):
        yield "Tool names must be unique."
    turns = [list(turn) for _, turn in groupby(parts(request), lambda part: part.by_model)]
    for before, after in pairwise([[], *turns, []]):
        calls = [x.id for x in before if x.kind == "call"]
        if sorted(calls, key=str) != sorted((x.id for x in after if x.kind == "result"), key=str):
            yield "Each tool call must be followed by its result, and each result follow its call."
    most = next((n for x, n in _LONGEST_REPLIES.items() if re.match(x, request.model)), None)
    if request.api != "responses" and not 1 <= (request.cap or 1) <= (most or 2**31):
        yield f"max_tokens is too large: {request.cap}. This model supports at most {most}."


def _chat(request):
    model, body = request.model, request.body
    if not re.match(_OPENAI, model):
        return
    yield from _openai(request, body.get("reasoning_effort"))
    if len(request.tools) > 128:
        yield "tools: the array is too long. The most is 128."
    if re.match(_OPENAI_REASONS, model) and "max_tokens" in body:
        yield "max_tokens is not supported with this model. Use max_completion_tokens."
    unasked = "medium" if re.match(_OPENAI_REASONS_UNASKED, model) else "none"
    reasons = body.get("reasoning_effort", unasked) != "none"
    if request.tools and reasons and re.match(_NO_TOOLS_WHILE_REASONING, model):
        yield "Function tools with reasoning_effort are not supported. Use /v1/responses."


def _responses(request):
    body = request.body
    if not re.match(_OPENAI, request.model):
        yield "This server has only Chat Completions."
    yield from _openai(request, body.get("reasoning", {}).get("effort"))
    for name in body.keys() & {"messages", "max_tokens", "reasoning_effort", "response_format"}:
        yield f"Unknown parameter: {name}."
    if (request.cap or 16) < 16:
        yield "max_output_tokens must be at least 16."
    for thought in (x for x in parts(request) if x.kind == "thought"):
        if not thought.signature and body.get("store") is False:
            yield "The reasoning item was not found. Items are not kept when store is false."
        if thought.signature not in (None, sign(thought.text)):
            yield "The encrypted content could not be verified."


def _openai(request, effort):
    if effort and not re.match(_OPENAI_REASONS, request.model):
        yield "The reasoning effort is not supported with this model."
    if effort == "minimal" and re.match(r"gpt-5\.|gpt-[6-9]|o\d", request.model):
        yield "This model does not support the effort minimal."
    if effort == "none" and re.match(
        r"gpt-5(-|$)|gpt-6-astra|gpt-6\.\d-(sol|astra)|o\d", request.model
    ):
        yield "This model does not support the effort none."
    for tool in request.declarations:
        schema = tool.get("parameters") or {}
        closed = schema.get("additionalProperties") is False
        all_required = set(schema.get("required", ())) == set(schema.get("properties", ()))
        if tool.get("strict") and not (closed and all_required):
            yield f"Invalid schema for {tool['name']}: a strict one is closed, and requires all."


def _anthropic(request):
    model, body, said = request.model, request.body, parts(request)
    thinking = body.get("thinking", {})
    if request.cap is None:
        yield "max_tokens: Field required"
    if any(x.kind == "text" and not x.text.strip() for x in said):
        yield "Text content blocks must contain text that is not white space."
    if any(x.kind == "thought" and x.signature != sign(x.text) for x in said):
        yield "A thinking block cannot be modified."
    if any(x.kind == "call" and not re.fullmatch(r"[\w-]+", x.id, re.ASCII) for x in said):
        yield "tool_use.id must have only letters, digits, _ and -."
    if any(
        x["input_schema"].get("type") != "object"
        for x in request.declarations
        if "input_schema" in x
    ):
        yield "input_schema.type must be object."
    if json.dumps(body).count('"cache_control": {') > 4:
        yield "At most 4 blocks may have cache_control."
    if thinking.get("type") == "enabled":
        if re.match(r"claude-(\w+-5|opus-4-[78])", model):
            yield "thinking.type.enabled is not supported for this model. Use adaptive."
        if not 1024 <= thinking["budget_tokens"] < request.cap:
            yield "thinking.budget_tokens must be at least 1024, and less than max_tokens."
    latest = re.match(r"claude-(sonnet|opus)-5-[56]", model)
    if thinking.get("type") == "disabled" and latest:
        yield "thinking.type.disabled is not supported for this model."
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if forced and (latest or thinking.get("type") == "enabled"):
        yield "tool_choice may not force the use of a tool here."


def _google(request):
    config = request.body.get("generationConfig", {})
    thinking = {x.lower().replace("_", ""): y for x, y in config.get("thinkingConfig", {}).items()}
    older, pro = re.match(r"gemini-[12]", request.model), "-pro" in request.model
    if any(not message.get("parts") for message in request.messages):
        yield "contents.parts must not be empty."
    if "thinkinglevel" in thinking and (older or "thinkingbudget" in thinking):
        yield "A thinking level is not supported for this model, nor beside a budget."
    if pro and (thinking.get("thinkingbudget") == 0 or thinking.get("thinkinglevel") == "MINIMAL"):
        yield "This model only works in thinking mode."
    if older and request.tools and config.get("responseMimeType") == "application/json":
        yield "Function calling with a response mime type of application/json is unsupported."
    for _, turn in groupby(parts(request), lambda part: part.by_model):
        first = next((x for x in turn if x.kind == "call"), None)
        if first and not older and first.signature not in (sign(first.text), _UNSIGNED):
            yield "A function call is missing its thought_signature."
