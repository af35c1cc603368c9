"""One conversation in the forms of chat, Messages and Responses, with the changes clients make."""

from typing import NamedTuple


class Turn(NamedTuple):
    role: str
    text: str
    reasoning: str | None = None


class Staged(NamedTuple):
    system: str
    tools: tuple
    turns: tuple

    def followed(self, number):
        """Return the request of the next turn, with the answer to this one."""
        answer = Turn("assistant", words("answer", number), words("thought", number))
        return self._replace(turns=(*self.turns, answer, Turn("user", words("question", number))))


def words(subject, number=0):
    return f"This is {subject} number {number}, which is long enough to fill some blocks. " * 2


def opening(subject="task"):
    return Staged(words("the system prompt"), ("read", "write"), (Turn("user", words(subject)),))


def _schema(name):
    return {"type": "object", "properties": {"path": {"type": "string", "description": name}}}


def as_chat(staged):
    messages = [{"role": "system", "content": staged.system}]
    for role, text, reasoning in staged.turns:
        messages.append({"role": role, "content": text, "reasoning_content": reasoning})
    functions = [{"name": name, "parameters": _schema(name)} for name in staged.tools]
    return {"messages": messages, "tools": [{"type": "function", "function": f} for f in functions]}


def as_messages(staged):
    messages = []
    for role, text, reasoning in staged.turns:
        thinking = [{"type": "thinking", "thinking": reasoning, "signature": "s"}]
        content = [*(thinking if reasoning else []), {"type": "text", "text": text}]
        messages.append({"role": role, "content": content})
    tools = [{"name": name, "input_schema": _schema(name)} for name in staged.tools]
    return {"system": staged.system, "messages": messages, "tools": tools, "max_tokens": 8}


def as_responses(staged):
    items = []
    for role, text, reasoning in staged.turns:
        if reasoning:
            content = [{"type": "reasoning_text", "text": reasoning}]
            items.append({"type": "reasoning", "id": "r", "summary": [], "content": content})
        items.append({"role": role, "content": text})
    tools = [{"type": "function", "name": n, "parameters": _schema(n)} for n in staged.tools]
    return {"instructions": staged.system, "input": items, "tools": tools}


FORMS = {"chat/completions": as_chat, "messages": as_messages, "responses": as_responses}


def with_timestamp(staged):
    return staged._replace(system=f"It is 09:41. {staged.system}")


def with_edited_question(staged):
    turns = list(staged.turns)
    turns[2] = Turn("user", words("a better question"))
    return staged._replace(turns=tuple(turns))


def with_reordered_tools(staged):
    return staged._replace(tools=staged.tools[::-1])


def with_another_tool(staged):
    return staged._replace(tools=(*staged.tools, "search"))


def without_reasoning(staged):
    return staged._replace(turns=tuple(turn._replace(reasoning=None) for turn in staged.turns))


def compacted(staged):
    return staged._replace(turns=(Turn("user", words("a summary")), *staged.turns[-4:]))


CHANGES = {
    with_timestamp: ("changed_start", "messages[0]", "system", "instructions"),
    with_edited_question: ("edited_message", "messages[3]", "messages[2]", "input[3]"),
    with_reordered_tools: ("reordered_tools", "tools", "tools", "tools"),
    with_another_tool: ("changed_tools", "tools", "tools", "tools"),
    without_reasoning: ("dropped_reasoning", "messages[2]", "messages[1]", "input[1]"),
    compacted: ("compacted_history", "messages[1]", "messages[0]", "input[0]"),
}
"""Each change has its kind, and then the part at which it diverges in each of the forms."""
