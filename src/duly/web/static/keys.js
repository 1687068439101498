// Shortcuts. None of them changes anything in the ledger.
"use strict";
{
  let leader = 0; // when "g" was pressed

  function move(by) {
    const rows = [...document.querySelectorAll("[data-row]")].filter((row) => row.querySelector("a"));
    const at = rows.indexOf(document.activeElement.closest("[data-row]"));
    rows[Math.max(0, Math.min(rows.length - 1, at + by))]?.querySelector("a").focus();
  }

  const actions = {
    g: () => (leader = Date.now()),
    j: () => move(1),
    k: () => move(-1),
    x: () => document.activeElement.closest("[data-row]")?.querySelector("[type=checkbox]")?.click(),
    "/": () => document.querySelector("[type=search]")?.focus(),
    "?": () => document.getElementById("keys").showModal(),
  };

  document.addEventListener("keydown", (event) => {
    const typing = event.target.matches("textarea, select, input:not([type=checkbox])");
    if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
    const link = [...document.querySelectorAll("[data-key]")].find((x) => x.dataset.key === event.key);
    if (link && Date.now() - leader < 1500) return link.click();
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}
