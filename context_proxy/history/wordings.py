"""What particular clients write into a conversation. Every such wording is in this table, and nowhere else.

Structure decides wherever it can, since clients change their words from release to release. A wording is used only
where two things look alike in structure, such as a person's message and a tool's result in the user's role.
"""

import re

# Project rules in a user message or text part. These are the default of `pin.patterns`.
RULES = (
    r"\A\s*<system-reminder>[\s\S]*\b(?:CLAUDE|AGENTS)(?:\.local)?\.md",  # Claude Code
    r"\A\s*# AGENTS\.md instructions",  # Codex
)

# Tools whose calls hold an agent's state, as globs in lower case. Together they are the default of `pin.tools`.
SKILL_TOOLS = ("skill",)  # Claude Code, OpenCode
TODO_TOOLS = ("todowrite", "todo_write", "write_todos", "update_plan", "tasklist")  # each call holds the whole list
TODO_ITEM_TOOLS = ("taskcreate", "taskupdate")  # Claude Code: each call changes one item
STATE_TOOLS = (*TODO_TOOLS, *TODO_ITEM_TOOLS, *SKILL_TOOLS)
# Of the tools that `pin.tools` names, these are taken to replace their whole state at each call.
REPLACING_TOOLS = (*TODO_TOOLS, "*todo*", "*plan*")

# The opening of a client's own note, in the user's role or the system's.
NOTE = re.compile(
    r"<(?:system-reminder|environment_context|environment_details|turn_aborted)>[\s\S]*</[\w-]+>\Z"
    r"|\[ERROR\] You did not use a tool"  # Cline
    r"|Tool loaded\.\Z"  # Claude Code
    r"|The user hasn't heard from you in a while|The (?:TodoWrite tool hasn't|task tools haven't) been used"  # the same
    r"|Base directory for this skill:"  # Claude Code, before a skill's text
    r"|Attached media from tool result:"  # OpenCode
)
# A tag that wraps what a person wrote, so it does not make a note.
PERSON_TAG = re.compile(r"<(?:task|feedback|answer|user_message|user_query|user_input|question)>")  # Cline and its kin

# The opening of a tool's result that is sent as a user message.
RESULT_AS_USER = re.compile(
    r"\[[\w.-]+(?: [^\n]{0,500})?\] Result:"  # Cline
    r"|<(?:tool_result|tool_response|tool_output|function_results?|observation)\b"
    r"|<returncode>"  # mini-swe-agent
    r"|EXECUTION RESULT of \["  # OpenHands
    r"|exitcode: -?\d+ \(execution "  # AutoGen
    r"|(?P<plain>Observation|OBSERVATION|Tool (?:result|output)):"  # a person might write these too
)
# What a reply must hold for a message in such plain words to count as a result.
TEXT_CALL = re.compile(r"^\s*Action\b.*:|</[\w.-]+>\s*\Z|(?:```|\})\s*\Z", re.MULTILINE)

# The whole text of an old tool result that a client has pruned: one short line in brackets, which says that it was done
# to save room. "[redacted]", "[removed]" and the like are left out. Whoever writes those wants the text gone.
PRUNED_RESULT = re.compile(
    r"\[(?=[^\[\]\n]{1,120}\]\Z)(?!.*(?:redact|secret|sensitive|priva|confidential|credential|policy|user))(?:"
    r"(?:cleared|pruned|compacted|elided)\]"  # LangChain
    # Claude Code, OpenCode and OpenClaw have "[Old tool result content cleared]".
    r"|(?=.*\b(?:tool|results?|outputs?)\b)(?=.*\b(?:cleared|pruned|compacted|elided|omitted)\b).*"
    r"|(?=.*\b(?:cleared|pruned|removed|omitted|truncated)\b).*\b(?:save|free) (?:up )?(?:context|space|tokens)\b.*"
    r")\Z",
    re.IGNORECASE,
)

# A client's request for a summary, with which it will start its history again.
COMPACTION_REQUEST = re.compile(
    r"Your task is to create a detailed summary of (?:the|this) conversation"  # Claude Code
    r"|You are performing a CONTEXT CHECKPOINT COMPACTION"  # Codex
    r"|(?i:\b(?:summary of|summari[sz]e) (?:the|this|our) (?:whole |entire )?conversation)"
)
# A weaker sign of one, for a history that would otherwise look just like one with its oldest messages deleted.
SUMMARY_WORD = re.compile(r"summar|recap|condense|compact|hand-?(?:over|off)", re.IGNORECASE)
# The opening of such a request that holds the whole conversation in one message, which may then be of any size.
COMPACTION_TRANSCRIPT = re.compile(r"Here is the conversation so far:\s*<conversation>")  # OpenCode


def is_billing_line(text: str) -> bool:
    """Claude Code opens its system prompt with a block that is meant for Anthropic's servers, and that changes."""
    return text.startswith("x-anthropic-billing-header:") and "\n" not in text.strip()
