// Talks to the server. Addresses are relative, so the page works behind a proxy's prefix.

export class Client {
  key = sessionStorage.getItem("key") ?? "";

  constructor(onLocked) {
    this.onLocked = onLocked;
  }

  remember(key) {
    sessionStorage.setItem("key", (this.key = key));
  }

  async call(path, { body, ...options } = {}) {
    const headers = body ? { "Content-Type": "application/json" } : {};
    // A header holds bytes, and a key may be in any script.
    if (this.key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`;
    const response = await fetch(path, { ...options, headers, body: JSON.stringify(body) }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server does not answer.");
    });
    if (response.ok) return response;
    if (response.status === 401) this.onLocked();
    const answer = await response.json().catch(() => ({}));
    throw new Error(answer.error?.message ?? `The server answered with status ${response.status}.`);
  }

  async json(path, options) {
    return (await this.call(path, options)).json();
  }

  // Server-sent events. EventSource can send neither a body nor a key.
  async *events(path, options) {
    const reader = (await this.call(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = piece.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if (/^data: ?\{/.test(line)) yield JSON.parse(line.slice("data:".length));
    }
  }
}
