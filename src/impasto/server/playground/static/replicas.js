// The replicas' state, from the public readiness route.

import { sleep } from "./client.js";
import { byId, make } from "./dom.js";

const POLL_MS = 1000;

export async function watchReplicas() {
  for (;;) {
    if (!document.hidden) byId("replicas").replaceChildren(...(await badges()));
    await sleep(POLL_MS);
  }
}

async function badges() {
  try {
    const health = await (await fetch("health/ready", { signal: AbortSignal.timeout(5000) })).json();
    return [
      ...(health.reason ? [badge("busy", health.reason)] : []),
      ...(health.waiting ? [badge("busy", `${health.waiting} waiting`)] : []),
      ...health.replicas.map(replicaBadge),
    ];
  } catch {
    return [badge("down", "The server does not answer")];
  }
}

function replicaBadge({ model, index, state, running, restarts }) {
  const facts = [model ? `${model}, replica ${index}` : `Replica ${index}`, state];
  if (running) facts.push(`${running} running`);
  if (restarts) facts.push(`${restarts} restart${restarts > 1 ? "s" : ""}`);
  return badge(state, facts.join(" · "));
}

function badge(state, textContent) {
  const item = make("li", { textContent });
  item.dataset.state = state;
  return item;
}
