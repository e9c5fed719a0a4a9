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

# A client's own note in the user's role, where it is not simply wrapped in a tag.
NOTE = re.compile(
    r"Tool loaded\.\Z"  # Claude Code
    r"|Base directory for this skill:"  # Claude Code, before a skill's text
    r"|Attached media from tool result:"  # OpenCode
)
# A tag that wraps what a person wrote, so it does not make a note.
PERSON_TAG = re.compile(r"<(?:task|feedback|answer|user_message|user_query|user_input|question)>")  # Cline and its kin

# The opening of a tool's result that is sent as a user message.
RESULT_AS_USER = re.compile(
    r"\[[\w.-]+(?: [^\n]{0,500})?\] Result:"  # Cline
    r"|<(?:tool_result|tool_response|tool_output|function_results?|observation)\b"
    r"|(?:Observation|OBSERVATION|Tool (?:result|output)):"  # ReAct prompts
)

# The whole text of an old tool result that a client has pruned.
PRUNED_RESULT = re.compile(
    r"\[cleared\]"  # LangChain
    r"|\[Old tool result content cleared\]"  # Claude Code, OpenCode, OpenClaw
)

# A client's request for a summary, with which it will start its history again.
COMPACTION_REQUEST = re.compile(
    r"Your task is to create a detailed summary of (?:the|this) conversation"  # Claude Code
    r"|You are performing a CONTEXT CHECKPOINT COMPACTION"  # Codex
    r"|(?i:\b(?:summary of|summari[sz]e) (?:the|this|our) (?:whole |entire )?conversation)"
)
