"""How each provider's API writes a conversation, a reply and an error."""

import base64
import hashlib
import json
from dataclasses import dataclass


@dataclass
class Part:
    """One piece of a conversation, whichever API it was sent to."""

    kind: str  # text, thought, call or result
    by_model: bool
    text: str = ""  # of a call, the tool's name
    id: str | None = None  # of a call, and of its result
    signature: str | None = None


def sign(thought):
    # Hex digits encode to the same characters in both of base64's alphabets.
    return base64.b64encode(hashlib.sha256(thought.encode()).hexdigest().encode()).decode()


def parts(request):
    """Return the conversation, without its instructions."""
    read = _google_parts if request.api == "google" else _parts
    messages = [x for x in request.messages if x.get("role") not in ("system", "developer")]
    return [part for message in messages for part in read(message)]


def _parts(item):
    """Read a message or a block. The names in OpenAI's and Anthropic's APIs do not collide."""
    by_model = item.get("role") == "assistant"
    match item:
        case {"role": "tool"}:
            yield Part("result", False, _text(item["content"]), item["tool_call_id"])
        case {"type": "function_call_output"}:
            yield Part("result", False, _text(item["output"]), item["call_id"])
        case {"type": "tool_result"}:
            yield Part("result", False, _text(item.get("content", "")), item["tool_use_id"])
        case {"type": "function_call"}:
            yield Part("call", True, item["name"], item["call_id"])
        case {"type": "tool_use"}:
            yield Part("call", True, item["name"], item["id"])
        case {"type": "reasoning"}:
            yield Part("thought", True, _text(item["summary"]), None, item.get("encrypted_content"))
        case {"type": "thinking"}:
            yield Part("thought", True, item["thinking"], None, item.get("signature"))
        case {"text": text} | {"content": str(text)}:
            yield Part("text", by_model, text)
        case {"content": list(blocks)}:
            yield from (x for block in blocks for x in _parts(block | {"role": item["role"]}))
    for call in item.get("tool_calls") or ():
        yield Part("call", True, call["function"]["name"], call["id"])


def _google_parts(message):
    for part in message["parts"]:
        if call := part.get("functionCall"):
            yield Part("call", True, call["name"], call.get("id"), part.get("thoughtSignature"))
        elif result := part.get("functionResponse"):
            first, *more = result["response"].values()  # a result that is a table is not wrapped
            text = json.dumps(result["response"]) if more else first
            yield Part("result", False, text, result.get("id"))
        else:
            kind = "thought" if part.get("thought") else "text"
            yield Part(kind, message["role"] == "model", part.get("text", ""))


def _text(content):
    return content if isinstance(content, str) else "".join(x.get("text", "") for x in content)


def invalid(request, reason):
    """Return the error with which the API refuses a request."""
    if request.api == "google":
        return {"code": 400, "status": "INVALID_ARGUMENT", "message": reason}
    return {"type": "invalid_request_error", "message": reason}


def failure(reply, request):
    return ({"type": "error"} if request.api == "anthropic" else {}) | {"error": reply.error}


def whole(reply, request):
    """Return the body of a reply."""
    writers = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "google": _google}
    return writers[request.api](reply, request)


def stream(reply, request):
    """Return a reply as server-sent events."""
    splitters = {"chat": _chunks, "responses": _response_events, "anthropic": _message_events}
    events = splitters.get(request.api, lambda body: [body])(whole(reply, request))
    lines = [f"event: {x.get('type')}\n" * ("type" in x) + f"data: {json.dumps(x)}" for x in events]
    return "\n\n".join([*lines, *["data: [DONE]"] * (request.api == "chat"), ""]).encode()


def _chat(reply, request):
    tools = [
        {
            "index": n,
            "id": f"call_{request.turn}_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for n, (name, arguments) in enumerate(reply.tools)
    ]
    message = {"role": "assistant", "content": reply.text or None, "tool_calls": tools or None}
    finish = "length" if reply.cut else "tool_calls" if tools else "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish}
    usage = {"prompt_tokens": reply.input, "completion_tokens": reply.output, "cost": reply.cost}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1_800_000_000,
        "model": request.model,
        "provider": "Loopback",
        "choices": [
            choice | ({"finish_reason": "error", "error": reply.error} if reply.error else {})
        ],
        "usage": usage | {"total_tokens": reply.input + reply.output} | reply.usage,
    }


def _chunks(body):
    [choice] = body["choices"]
    choice["delta"] = choice.pop("message")
    return [body | {"object": "chat.completion.chunk"}]


def _responses(reply, request):
    turn, text = request.turn, {"type": "output_text", "text": reply.text, "annotations": []}
    output = [
        {
            "type": "function_call",
            "id": f"fc_{turn}_{n}",
            "call_id": f"call_{turn}_{n}",
            "name": name,
            "arguments": json.dumps(arguments),
        }
        for n, (name, arguments) in enumerate(reply.tools)
    ] or [{"type": "message", "id": f"msg_{turn}", "role": "assistant", "content": [text]}]
    output = [item | {"status": "completed"} for item in output]
    if reply.thought:
        summary = [{"type": "summary_text", "text": reply.thought}]
        output.insert(0, {"type": "reasoning", "id": f"rs_{turn}", "summary": summary})
        if "reasoning.encrypted_content" in request.body.get("include", ()):
            output[0]["encrypted_content"] = sign(reply.thought)
    usage = {
        "input_tokens": reply.input,
        "output_tokens": reply.output,
        "total_tokens": reply.input + reply.output,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1_800_000_000,
        "model": request.model,
        "status": "failed" if reply.error else "incomplete" if reply.cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut else None,
        "error": reply.error,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": usage | reply.usage,
    }


def _response_events(body):
    begun = body | {"status": "in_progress", "output": [], "usage": None, "error": None}
    events = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(body["output"]):
        at, text = {"output_index": index, "item_id": item["id"]}, item.get("content")
        empty = item | {"content": []} if text else item
        events.append(at | {"type": "response.output_item.added", "item": empty})
        if text:
            delta = {"content_index": 0, "delta": text[0]["text"], "logprobs": []}
            events.append(at | {"type": "response.output_text.delta"} | delta)
        events.append(at | {"type": "response.output_item.done", "item": item})
    events.append({"type": f"response.{body['status']}", "response": body})
    return [event | {"sequence_number": n} for n, event in enumerate(events)]


def _anthropic(reply, request):
    content = [
        {"type": "tool_use", "id": f"toolu_{request.turn}_{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(reply.tools)
    ] or [{"type": "text", "text": reply.text}]
    if thought := reply.thought:
        content.insert(0, {"type": "thinking", "thinking": thought, "signature": sign(thought)})
    return {
        "id": f"msg_{request.turn}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": content,
        "stop_reason": "max_tokens" if reply.cut else "tool_use" if reply.tools else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": reply.input, "output_tokens": reply.output} | reply.usage,
    }


def _message_events(body):
    yield {"type": "message_start", "message": body | {"content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        empty = {
            x: type(block[x])() for x in ("text", "thinking", "signature", "input") if x in block
        }
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for name in empty:
            delta = {"type": f"{name}_delta", name: block[name]}
            if name == "input":
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block[name])}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop = {name: body[name] for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": stop, "usage": body["usage"]}
    yield {"type": "message_stop"}


def _google(reply, request):
    said = [{"functionCall": {"name": name, "args": args}} for name, args in reply.tools]
    if said:
        said[0]["thoughtSignature"] = sign(reply.tools[0][0])
    thoughts = [{"text": reply.thought, "thought": True}] if reply.thought else []
    content = {"role": "model", "parts": thoughts + (said or [{"text": reply.text}])}
    usage = {
        "promptTokenCount": reply.input,
        "candidatesTokenCount": reply.output,
        "totalTokenCount": reply.input + reply.output,
    }
    return {
        "candidates": [{"content": content, "finishReason": "MAX_TOKENS" if reply.cut else "STOP"}],
        "modelVersion": request.model,
        "usageMetadata": usage | reply.usage,
    }
