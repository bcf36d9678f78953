"""An extension for Pi, which has no hooks. It runs the hook command as Claude Code would."""

import json

from plugbox.agents.adapter import Setup

_HOOKS = """
import { execFile } from "node:child_process";
import { resolve } from "node:path";
const [toolCommand, events, chatCommand] = %s, notes = new Map();
const names = { bash: "Bash", read: "Read", write: "Write", edit: "Edit", grep: "Grep", find: "Glob", ls: "Glob" };
const hasFile = (tool) => ["read", "write", "edit"].includes(tool);
function standard(tool, input) {
  if (!hasFile(tool)) return input;
  const { path, edits, ...rest } = input, joined = (key) => edits.map((edit) => edit[key]).join("\\n");
  const strings = edits && { old_string: joined("oldText"), new_string: joined("newText") };
  return { file_path: resolve(path.replace(/^@/, "").replace(/^~(?=\\/)/, process.env.HOME)), ...rest, ...strings };
}
function own(tool, input) {
  if (!hasFile(tool)) return input;
  const { file_path: path, old_string: oldText, new_string: newText, ...rest } = input;
  return { path, ...rest, ...(tool === "edit" && { edits: [{ oldText, newText }] }) };
}
const textOf = ({ content }) => content.map((part) => part.text ?? "").join("");
async function run([program, ...words], event, fields) {
  const reply = await new Promise((done, fail) => {
    const child = execFile(program, words, { maxBuffer: Infinity }, (error, out) => (error ? fail(error) : done(out)));
    child.stdin.on("error", fail).end(JSON.stringify({ hook_event_name: event, ...fields }));
  });
  return JSON.parse(reply);
}
async function ask(event, { toolName, toolCallId, input }, more) {
  if (!names[toolName] || !events.includes(event)) return {};
  const call = { tool_name: names[toolName], tool_input: standard(toolName, input), tool_use_id: toolCallId };
  return (await run(toolCommand, event, { ...call, ...more })).hookSpecificOutput;
}
function chat(pi) {
  let continued = false;
  const session = (context) => ({ session_id: context.sessionManager.getSessionId() });
  pi.on("input", async ({ text, images, source }, context) => {
    if (source === "extension") return;
    const said = await run(chatCommand, "UserPromptSubmit", { prompt: text, ...session(context) });
    const added = said.hookSpecificOutput?.additionalContext;
    continued = false;
    if (said.decision) context.ui.notify(said.reason, "error");
    if (said.decision) return { action: "handled" };
    if (added) return { action: "transform", text: `${text}\\n\\n${added}`, images };
  });
  pi.on("agent_end", async ({ messages }, context) => {
    const last = messages.at(-1);
    if (last?.stopReason !== "stop") return;
    const stop = { last_assistant_message: textOf(last), stop_hook_active: continued, ...session(context) };
    const said = await run(chatCommand, "Stop", stop);
    if ((continued = Boolean(said.decision))) pi.sendUserMessage(said.reason, { deliverAs: "followUp" });
  });
}
export default (pi) => {
  if (chatCommand) chat(pi);
  pi.on("tool_call", async (call) => {
    const said = await ask("PreToolUse", call);
    if (said.permissionDecision === "deny") return { block: true, reason: said.permissionDecisionReason };
    if (said.updatedInput) Object.assign(call.input, own(call.toolName, said.updatedInput));
    if (said.additionalContext) notes.set(call.toolCallId, said.additionalContext);
  });
  pi.on("tool_result", async (call) => {
    const text = textOf(call), part = (text) => ({ type: "text", text });
    const response = call.toolName === "bash" ? { stdout: text, stderr: "" } : text;
    const said = await (call.isError
      ? ask("PostToolUseFailure", call, { error: text })
      : ask("PostToolUse", call, { tool_response: response }));
    const added = [notes.get(call.toolCallId), said.additionalContext].filter(Boolean).map(part);
    const output = said.updatedToolOutput?.stdout ?? said.updatedToolOutput;
    const content = output === undefined ? call.content : [part(output.trim ? output : JSON.stringify(output))];
    notes.delete(call.toolCallId);
    if (added.length || content !== call.content) return { content: [...content, ...added] };
  });
};
"""


def hooks_extension(setup: Setup) -> str:
    return _HOOKS % json.dumps([setup.hook_command, setup.hook_events, setup.chat and setup.chat.hook_command])
