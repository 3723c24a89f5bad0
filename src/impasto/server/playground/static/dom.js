// Text reaches the page only through text nodes and properties, never as markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const button = (textContent, onclick, more) => make("button", { type: "button", textContent, onclick, ...more });

// Unchanged text is left alone, so that a selection lasts and a screen reader does not repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Empties an element, and frees the files that it showed.
export function release(element) {
  for (const each of element.querySelectorAll("[src], [href]")) URL.revokeObjectURL(each.src ?? each.href);
  element.replaceChildren();
}
