// Text reaches the page only through textContent and properties, never as markup.

export const byId = (id) => document.getElementById(id);

export const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
