// The panel with the curl command.

import { curlCommand } from "./curl.js";
import { byId, make, release, setText } from "./dom.js";

export class CommandPanel {
  constructor() {
    byId("copy").addEventListener("click", () => this.copy());
  }

  // With no recipe, there are only the notes.
  show(recipe, needsKey, notes) {
    const { command = "", inputs = [] } = recipe ? curlCommand(recipe, needsKey) : {};
    setText(byId("curl"), command);
    setText(byId("curl-notes"), notes.join(" "));
    Object.assign(byId("copy"), { textContent: "Copy", disabled: !command });
    release(byId("curl-files"));
    if (inputs.length) byId("curl-files").append("It reads from the current folder:");
    for (const { file, name } of inputs) {
      // A painted mask or a pasted picture is nowhere on disk, so each can be saved from here.
      const link = file instanceof File && make("a", { href: URL.createObjectURL(file), download: name }, name);
      byId("curl-files").append(" ", link || name);
    }
  }

  async copy() {
    try {
      await navigator.clipboard.writeText(byId("curl").textContent);
    } catch {
      // There is no navigator.clipboard over plain HTTP, except on localhost.
      getSelection().selectAllChildren(byId("curl"));
      if (!document.execCommand("copy")) return;
    }
    byId("copy").textContent = "Copied";
  }
}
