// Usage: node ai_sdk.mjs URL PROVIDER whole|streamed QUESTION...  It prints each answer on a line.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const [url, provider, manner, ...questions] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "none" };
const model = {
  responses: () => createOpenAI(settings)("any"),
  chat: () => createOpenAI(settings).chat("any"),
  compatible: () => createOpenAICompatible({ name: "omni", ...settings })("any"),
  anthropic: () => createAnthropic(settings)("any"),
}[provider]();
const forecast = tool({
  description: "The weather on a day.",
  inputSchema: jsonSchema({ type: "object", properties: { day: { type: "integer" } }, required: ["day"] }),
  execute: ({ day }) => `hail-${100 + day}`,
});

const messages = [];
for (const content of questions) {
  messages.push({ role: "user", content });
  const asked = { model, messages, tools: { forecast }, stopWhen: stepCountIs(2), maxRetries: 0 };
  const result = manner === "streamed" ? streamText(asked) : await generateText(asked);
  console.log(await result.text);
  // Before version 7, `response` had the messages of every step.
  messages.push(...((await result.responseMessages) ?? (await result.response).messages));
}
