"""Requests of many shapes, for record_prompts.py to record and for test_agents.py to continue.

Each table maps the name of a case to the fields of its body. An engine may refuse any of them.
"""

import base64
import zlib

SCHEMA = {"required": ["path"], "properties": {"path": {"type": "string"}}, "type": "object"}
ARGUMENTS = '{"path":"café <a>.txt","lines":[1,2.5]}'
BILLING = "x-anthropic-billing-header: cc_version=2.1.7; cch=4f1e;"
CACHED = {"cache_control": {"type": "ephemeral"}}
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAEElEQVR4nGP4z8AARAwQCgAf7gP9i18U1AAAAABJRU5E"
    "rkJggg=="
)
IMAGE_URL = f"data:image/png;base64,{PNG}"
ODD_SCHEMA = {"type": "object", "properties": {"n": {"type": "int"}, "s": {"type": "varchar(9)"}}}
NESTED_DEFINITIONS = {
    "type": "object",
    "properties": {"a": {"$defs": {"A": {"type": "string"}}, "$ref": "#/$defs/A"}},
}
OWN_VARIABLES = {"chat_template_kwargs": {"mood": "calm", "enable_thinking": False}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


ASK = turn("user", "Read the file.")
AGAIN = turn("user", "And then?")
ANSWER = turn("assistant", "It is empty.")
RULES = turn("system", "Be brief.")


def _chat_cases():
    function = {"name": "read", "description": "Reads a <file>.", "parameters": SCHEMA}
    tools = [
        {"type": "function", "function": function},
        {"type": "function", "function": {"name": "stop"}},
    ]
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
    calling = turn("assistant", None, tool_calls=[call])

    def chat(*messages, **fields):
        return {"messages": list(messages), **fields}

    def with_tool(outer=(), **changes):
        tool = {"type": "function", "function": {**function, **changes}, **dict(outer)}
        return chat(ASK, tools=[tool])

    def with_result(content, **fields):
        result = turn("tool", content, tool_call_id="c1", **fields)
        return chat(ASK, calling, result, tools=tools)

    def with_arguments(arguments):
        changed = {**call, "function": {"name": "read", "arguments": arguments}}
        result = turn("tool", "Done.", tool_call_id="c1")
        return chat(ASK, turn("assistant", "", tool_calls=[changed]), result, tools=tools)

    def with_answer(content, **fields):
        return chat(ASK, turn("assistant", content, **fields), AGAIN)

    developer = turn("developer", "Use tools.")
    reference = {"type": "tool_reference", "name": "read"}
    image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    return {
        "plain": chat(ASK),
        "system": chat(RULES, ASK, ANSWER, AGAIN),
        "two systems": chat(RULES, turn("system", "Be kind."), ASK),
        "late system": chat(RULES, ASK, ANSWER, turn("system", "Hurry."), AGAIN),
        "system parts": chat(turn("system", [text("Be brief."), text("Be kind.", **CACHED)]), ASK),
        "billing header": chat(turn("system", f"{BILLING}\nBe brief."), ASK),
        "billing part": chat(turn("system", [text(BILLING), text("Be brief.")]), ASK),
        "developer": chat(developer, ASK),
        "named developer": chat({**developer, "name": "ops"}, ASK),
        "system and developer": chat(RULES, developer, ASK),
        "late developer": chat(ASK, ANSWER, turn("developer", [text("A."), text("B.")]), AGAIN),
        "developer and late system": chat(developer, ASK, RULES, AGAIN),
        "developer with tools": chat({**developer, "tools": tools[:1]}, ASK),
        "system with tools": chat({**RULES, "tools": tools[:1]}, ASK),
        "function role": chat(ASK, ANSWER, turn("function", "Done.", name="read")),
        "root role": chat(turn("root", "Obey."), ASK),
        "reminder role": chat(ASK, turn("latest_reminder", "It is Monday."), AGAIN),
        "invented role": chat(ASK, turn("critic", "Too short."), AGAIN),
        "capital role": chat(turn("System", "Be brief."), ASK),
        "names": chat({**RULES, "name": "s"}, {**ASK, "name": "u"}, {**ANSWER, "name": "a"}, AGAIN),
        "unknown field": chat({**ASK, "mood": "calm"}),
        "task": chat({**ASK, "task": "query"}),
        "text parts": chat(turn("user", [text("One."), text(""), text("Two.")])),
        "string parts": chat(turn("user", ["One.", text("Two.")])),
        "input text part": chat(turn("user", [text("One.", "input_text")])),
        "no parts": chat(turn("user", []), AGAIN),
        "empty text": chat(turn("system", ""), turn("user", ""), AGAIN),
        "image": chat(turn("user", [image, text("What is it?")])),
        "answer parts": with_answer([text("One."), text("Two.")]),
        "null answer": with_answer(None),
        "refusal part": with_answer([{"type": "refusal", "refusal": "No."}]),
        "refusal field": with_answer(None, refusal="No."),
        "thinking part": with_answer([{"type": "thinking", "thinking": "Hm."}, text("Yes.")]),
        "reasoning part": with_answer([text("Hm.", "reasoning"), text("Yes.")]),
        "reasoning": with_answer("Yes.", reasoning="Hm."),
        "reasoning content": with_answer("Yes.", reasoning_content="Hm."),
        "both reasonings": with_answer("Yes.", reasoning="One.", reasoning_content="Two."),
        "phase": with_answer("Yes.", phase="final_answer"),
        "no tool calls": with_answer("Yes.", tool_calls=[]),
        "last answer": chat(ASK, ANSWER),
        "last answer with reasoning": chat(ASK, {**ANSWER, "reasoning_content": "Hm."}),
        "last tool call": chat(ASK, calling, tools=tools),
        "continued answer": chat(
            ASK, ANSWER, continue_final_message=True, add_generation_prompt=False
        ),
        "no generation prompt": chat(ASK, add_generation_prompt=False),
        "special tokens": chat(ASK, add_special_tokens=True),
        "tools": chat(RULES, ASK, tools=tools),
        "reordered tool": chat(
            ASK, tools=[{"function": dict(reversed(function.items())), "type": "function"}]
        ),
        "strict tool": with_tool(strict=True),
        "null description": with_tool(description=None),
        "unknown tool field": with_tool(outer=CACHED, examples=["a"]),
        "deferred function": with_tool(defer_loading=True),
        "deferred tool": with_tool(outer={"defer_loading": True}),
        "odd schema": with_tool(parameters=ODD_SCHEMA),
        "nested definitions": with_tool(parameters=NESTED_DEFINITIONS),
        "choice auto": chat(ASK, tools=tools, tool_choice="auto"),
        "choice none": chat(ASK, tools=tools, tool_choice="none"),
        "choice required": chat(ASK, tools=tools, tool_choice="required"),
        "choice named": chat(
            ASK, tools=tools, tool_choice={"type": "function", "function": {"name": "read"}}
        ),
        "empty tools": chat(ASK, tools=[]),
        "tool result": with_result("Done."),
        "named tool result": with_result("Done.", name="read"),
        "tool result parts": with_result([text("One."), text("Two.")]),
        "tool reference": with_result([reference]),
        "tool reference and text": with_result([text("Found:"), reference]),
        "empty arguments": with_arguments(""),
        "broken arguments": with_arguments('{"path":'),
        "list arguments": with_arguments("[1]"),
        "object arguments": with_arguments({"path": "a"}),
        "effort": chat(ASK, reasoning_effort="high"),
        "effort none": chat(ASK, reasoning_effort="none"),
        "effort and variables": chat(ASK, reasoning_effort="low", **OWN_VARIABLES),
        "effort twice": chat(
            ASK, reasoning_effort="low", chat_template_kwargs={"reasoning_effort": "high"}
        ),
        "reasoning object": chat(ASK, reasoning={"effort": "none"}),
        "reasoning enabled": chat(ASK, reasoning={"enabled": True}),
        "thinking object": chat(ASK, thinking={"type": "disabled"}),
        "variables": chat(ASK, **OWN_VARIABLES),
        "unset variables": chat(
            ASK, chat_template_kwargs={"mood": "auto", "enable_thinking": None}
        ),
        "documents": chat(ASK, documents=[{"title": "A", "text": "B"}]),
        "json answer": chat(ASK, response_format={"type": "json_object"}),
        "input ids": chat(ASK, input_ids=list(range(100, 140))),
    }


def _messages_cases():
    read = {"name": "read", "description": "Reads a <file>.", "input_schema": SCHEMA}
    stop = {"name": "stop", "input_schema": {}}
    tools = [read, stop]
    use = {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "café <a>.txt"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    found = {"type": "search_result", "source": "a.md", "title": "A", "content": [text("B.")]}
    reference = {"type": "tool_reference", "tool_name": "stop"}
    reminder = turn("system", "Hurry. ")

    def request(*messages, **fields):
        return {"messages": list(messages), **fields}

    def result(content, **fields):
        return {"type": "tool_result", "tool_use_id": "c1", "content": content, **fields}

    def after_call(*blocks):
        return request(ASK, turn("assistant", [use]), turn("user", list(blocks)), tools=tools)

    def with_answer(*blocks, **fields):
        return request(ASK, turn("assistant", list(blocks)), AGAIN, **fields)

    def with_change(kind, tool):
        change = turn("system", [{"type": kind, "tool": tool}, text("The tools have changed.")])
        return request(ASK, change, tools=[read, {**stop, "defer_loading": True}])

    def with_server_tool(kind, name):
        return request(ASK, tools=[{"type": kind, "name": name}, read])

    claude_code = request(
        turn("user", [text("<system-reminder>A.</system-reminder>"), text("Read it.", **CACHED)]),
        turn("system", [text("Plan mode is off.")]),
        turn("assistant", [thought, text("I will."), use]),
        turn("user", [result([text("Line 1.")], **CACHED)]),
        reminder,
        system=[text(BILLING), text("You are an agent.", **CACHED), text("Be brief.", **CACHED)],
        tools=[read, {**stop, **CACHED}],
        metadata={"user_id": "someone"},
        output_config={"effort": "high"},
    )
    return {
        "plain": request(ASK),
        "claude code": claude_code,
        "claude code thinking": {**claude_code, "thinking": {"type": "adaptive"}},
        "system": request(ASK, ANSWER, AGAIN, system="Be brief."),
        "blank system": request(ASK, system=" "),
        "system blocks": request(ASK, system=[text("Be brief."), text(""), text("Be kind.")]),
        "billing block": request(ASK, system=[text(BILLING), text("Be brief.")]),
        "billing line": request(ASK, system=f"{BILLING}\nBe brief."),
        "first system role": request(RULES, ASK),
        "system and system role": request(reminder, ASK, system="Be brief."),
        "system role after user": request(ASK, reminder, ANSWER, AGAIN, system="Be brief."),
        "system role after answer": request(ASK, ANSWER, reminder, AGAIN),
        "system role last": request(turn("user", [text("A."), text("B.")]), reminder),
        "system role blocks": request(ASK, turn("system", [text(BILLING), text("A "), text("B")])),
        "empty system role": request(ASK, turn("system", ""), turn("system", []), AGAIN),
        "cleared system role": request(
            ASK, {**reminder, "clear_at": "next_user_message"}, ANSWER, AGAIN
        ),
        "uncleared system role": request(ASK, {**reminder, "clear_at": "next_user_message"}),
        "text blocks": request(turn("user", [text("One."), text(""), text("Two.", **CACHED)])),
        "no blocks": request(turn("user", []), turn("assistant", []), AGAIN),
        "image": request(turn("user", [image, text("What is it?")])),
        "search result": request(turn("user", [found, text("Sum it up.")])),
        "stray tool reference": request(turn("user", [reference, text("Use it.")]), tools=tools),
        "thinking": with_answer(thought, {**thought, "thinking": "Ah."}, text("Yes.")),
        "only thinking": with_answer(thought),
        "empty thinking": with_answer({**thought, "thinking": ""}, text("Yes.")),
        "redacted thinking": with_answer({"type": "redacted_thinking", "data": "AA"}, text("Yes.")),
        "answer with a result": with_answer(text("Yes."), result("Done.")),
        "answer with result blocks": with_answer(result([text("Done.")])),
        "last answer": request(ASK, ANSWER),
        "tools": request(ASK, tools=tools),
        "empty tools": request(ASK, tools=[]),
        "custom tool": request(ASK, tools=[{"type": "custom", **read}]),
        "strict tool": request(ASK, tools=[{**read, "strict": True}]),
        "deferred tool": request(ASK, tools=[{**read, "defer_loading": False}, stop]),
        "deferred bare tool": request(ASK, tools=[read, {**stop, "defer_loading": True}]),
        "odd schema": request(ASK, tools=[{**read, "input_schema": ODD_SCHEMA}]),
        "web search": with_server_tool("web_search_20250305", "web_search"),
        "bash": with_server_tool("bash_20250124", "bash"),
        "computer": with_server_tool("computer_20250124", "computer"),
        "text editor": with_server_tool("text_editor_20250728", "str_replace_based_edit_tool"),
        "only a server tool": request(ASK, tools=[{"type": "bash_20250124", "name": "bash"}]),
        "choice auto": request(ASK, tools=tools, tool_choice={"type": "auto"}),
        "choice any": request(ASK, tools=tools, tool_choice={"type": "any"}),
        "choice none": request(ASK, tools=tools, tool_choice={"type": "none"}),
        "choice tool": request(ASK, tools=tools, tool_choice={"type": "tool", "name": "read"}),
        "tool result": after_call(result("Done.")),
        "failed tool": after_call(result("No such file.", is_error=True)),
        "empty tool result": after_call(result([]), {"type": "tool_result", "tool_use_id": "c1"}),
        "tool result blocks": after_call(result([text("One."), text(""), text("Two.")])),
        "text around results": after_call(text("Before."), result("Done."), text("After.")),
        "image in a result": after_call(result([text("A picture:"), image])),
        "search result in a result": after_call(result([found, text("Done.")])),
        "tool reference": after_call(result([reference])),
        "tool reference and text": after_call(result([text("A."), reference, text("B.")])),
        "two calls": request(
            ASK,
            turn("assistant", [use, text("And:"), {**use, "id": "c2", "input": {}}]),
            turn("user", [result("Two.", tool_use_id="c2"), result("One.")]),
            tools=tools,
        ),
        "tool added": with_change("tool_addition", {"type": "tool_reference", "name": "stop"}),
        "tool defined": with_change(
            "tool_addition", {"type": "tool_definition", "definition": {**read, "name": "scan"}}
        ),
        "tool removed": with_change("tool_removal", {"type": "tool_reference", "name": "read"}),
        "thinking disabled": request(ASK, thinking={"type": "disabled"}),
        "thinking adaptive": with_answer(thought, text("Yes."), thinking={"type": "adaptive"}),
        "thinking enabled": request(
            ASK,
            thinking={"type": "enabled", "budget_tokens": 1024},
            max_tokens=1025,
            stop_sequences=list("aeo "),
        ),
        "effort": request(ASK, output_config={"effort": "xhigh"}),
        "effort without thinking": request(
            ASK, output_config={"effort": "low"}, thinking={"type": "disabled"}
        ),
        "json answer": request(
            ASK, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}
        ),
        "variables": request(ASK, **OWN_VARIABLES),
    }


def _responses_cases():
    read = {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA}
    stop = {"type": "function", "name": "stop", "parameters": {"type": "object"}, "strict": True}
    patch = {"type": "custom", "name": "patch", "description": "Edits files."}
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    files = {"type": "namespace", "name": "files", "description": "Files.", "tools": [read, patch]}
    call = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": ARGUMENTS}
    patching = {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "+ café"}
    patched = {"type": "custom_tool_call_output", "call_id": "c2", "output": "Patched."}
    image = {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"}
    packed = base64.urlsafe_b64encode(zlib.compress(b"Hm.")).decode()

    def request(*items, **fields):
        return {"input": list(items), **fields}

    def message(role, *texts, **fields):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", **turn(role, [text(one, kind) for one in texts], **fields)}

    def output(content, call_id="c1"):
        return {"type": "function_call_output", "call_id": call_id, "output": content}

    def reasoning(summary=(), content=(), **fields):
        item = {"type": "reasoning", "summary": [text(one, "summary_text") for one in summary]}
        if content:
            item["content"] = [text(one, "reasoning_text") for one in content]
        return {**item, **fields}

    def with_answer(*items):
        return request(ASK, *items, AGAIN)

    def with_choice(choice):
        return request(ASK, tools=[read, patch], tool_choice=choice)

    yes = message("assistant", "Yes.")
    looking = message("assistant", "I will look.", phase="commentary")
    return {
        "plain": {"input": "Read the file."},
        "codex": request(
            message("developer", "<permissions>A.</permissions>", "<skills>B.</skills>"),
            message("user", "<environment>C.</environment>"),
            message("user", "Read the file."),
            reasoning(["Plan."], ["Hm."], encrypted_content=None),
            looking,
            {**call, "namespace": "files"},
            output("Line 1."),
            patching,
            patched,
            message("assistant", "Done.", phase="final_answer"),
            message("user", "And then?"),
            instructions="You are an agent.",
            tools=[{**read, "strict": False}, patch, files, {"type": "web_search"}],
            tool_choice="auto",
            parallel_tool_calls=False,
            reasoning={"effort": "medium", "summary": "auto"},
            include=["reasoning.encrypted_content"],
        ),
        "instructions": request(ASK, ANSWER, AGAIN, instructions="Be brief."),
        "system": request(RULES, ASK),
        "instructions and system": request(message("system", "A.", "B."), ASK, instructions="C."),
        "late system": request(ASK, ANSWER, RULES, AGAIN),
        "developer": request(turn("developer", "Use tools."), ASK),
        "late developer": request(ASK, yes, message("developer", "A."), AGAIN, instructions="B."),
        "billing header": request(ASK, instructions=f"{BILLING}\nBe brief."),
        "text parts": request(message("user", "One.", "", "Two.")),
        "chat parts": request(turn("user", [text("One."), text("Two.")])),
        "named user": request({**ASK, "name": "u"}),
        "image": request(turn("user", [image, text("What is it?", "input_text")])),
        "answer parts": with_answer(message("assistant", "One.", "Two.")),
        "whole answer": with_answer({**yes, "id": "msg_1", "status": "completed"}),
        "untyped answer parts": with_answer(turn("assistant", [text("Yes.", "input_text")])),
        "refusal": with_answer({**yes, "content": [{"type": "refusal", "refusal": "No."}]}),
        "two answers": with_answer(ANSWER, ANSWER, yes),
        "two phases": with_answer(looking, {**yes, "phase": "final_answer"}),
        "last answer": request(ASK, ANSWER),
        "unfinished answer": request(ASK, {**yes, "status": "in_progress"}),
        "reasoning content": with_answer(reasoning(content=["Hm.", "Ah."]), yes),
        "reasoning summary": with_answer(reasoning(["Plan.", "Act."], id="rs_1"), yes),
        "reasoning of both kinds": with_answer(reasoning(["Plan."], ["Hm."]), yes),
        "empty reasoning": with_answer(reasoning(), yes),
        "two reasonings": with_answer(reasoning(["A."]), yes, reasoning(["B."]), yes),
        "foreign reasoning": with_answer(reasoning(encrypted_content="gAAAA"), yes),
        "packed reasoning": with_answer(
            reasoning(encrypted_content=f"sglang-reasoning-v1.{packed}"), yes
        ),
        "tools": request(ASK, tools=[read]),
        "bare tool": request(ASK, tools=[read, stop]),
        "deferred tool": request(ASK, tools=[{**read, "defer_loading": True}]),
        "odd schema": request(ASK, tools=[{**read, "parameters": ODD_SCHEMA}]),
        "custom tool": request(ASK, tools=[patch]),
        "grammar tool": request(ASK, tools=[{**patch, "format": grammar}]),
        "namespace": request(ASK, tools=[files, read]),
        "only a namespace": request(ASK, tools=[files]),
        "only web search": request(ASK, tools=[{"type": "web_search"}]),
        "choice none": with_choice("none"),
        "choice required": with_choice("required"),
        "choice function": with_choice({"type": "function", "name": "read"}),
        "choice custom": with_choice({"type": "custom", "name": "patch"}),
        "choice allowed": with_choice(
            {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "function", "name": "read"}],
            }
        ),
        "call": request(ASK, call, output("Done."), tools=[read]),
        "whole call": request(
            ASK,
            {**call, "id": "fc_1", "status": "completed"},
            {**output("Done."), "id": "fco_1", "status": "completed"},
            tools=[read],
        ),
        "two calls": request(
            ASK, yes, call, {**call, "call_id": "c2"}, output("A."), output("B.", "c2")
        ),
        "answer after call": request(ASK, call, yes, output("Done.")),
        "empty arguments": request(ASK, {**call, "arguments": ""}, output("Done.")),
        "output parts": request(
            ASK, call, output([text("One.", "input_text"), text("Two.", "input_text")])
        ),
        "image in an output": request(ASK, call, output([text("A picture:", "input_text"), image])),
        "custom call": request(ASK, patching, patched, tools=[patch]),
        "additional tools": request(
            {"type": "additional_tools", "role": "developer", "tools": [read]}, ASK
        ),
        "effort": request(ASK, reasoning={"effort": "high"}),
        "effort none": request(ASK, reasoning={"effort": "none"}),
        "no effort": request(ASK, reasoning={"summary": "auto"}),
        "variables": request(ASK, reasoning={"effort": "low"}, **OWN_VARIABLES),
        "json answer": request(ASK, text={"format": {"type": "json_object"}}),
        "truncation": request(ASK, truncation="auto"),
    }


CASES = {
    "/v1/chat/completions": _chat_cases(),
    "/v1/messages": _messages_cases(),
    "/v1/responses": _responses_cases(),
}
OUTPUT_LIMITS = {
    "/v1/chat/completions": {"max_tokens": 1},
    "/v1/messages": {"max_tokens": 1},
    "/v1/responses": {"max_output_tokens": 3, "store": False},
}
