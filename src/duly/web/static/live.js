// Keeps the page up to date, and sends forms without leaving it. Every page also works without this.
"use strict";
{
  const [REFRESH_MS, LATE_MS, SETTLE_MS] = [2000, 3000, 800];
  const byId = (id) => document.getElementById(id);
  const remember = (name, value) => {
    document.cookie = `duly-${name}=${encodeURIComponent(value)}; path=/; max-age=31536000; samesite=lax`;
  };
  let paused = false;
  let latest = 0; // the number of the newest request: an older one's answer is out of date
  let pending = 0;
  let shownAt = new Date();
  let fading, settling;

  // Change `old` to look like `fresh`, keeping focus, scrolling, open details and what was typed.
  function morph(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
    }
    const key = (node) => node.getAttribute?.("id") ?? null;
    const wanted = new Set([...fresh.children].map(key));
    const kept = new Map();
    for (const child of [...old.children].filter(key)) {
      wanted.has(key(child)) ? kept.set(key(child), child) : child.remove();
    }
    let place = old.firstChild;
    for (const child of [...fresh.childNodes]) {
      const same = kept.get(key(child));
      while (same && place && !key(place)) {
        const spare = place;
        place = place.nextSibling;
        spare.remove();
      }
      const alike = !key(child) && place && !key(place) && place.nodeName === child.nodeName;
      const match = same ?? (alike ? place : null);
      if (match && match === place) place = place.nextSibling;
      else old.insertBefore(match ?? child, place);
      if (match) morph(match, child);
    }
    while (place?.nextSibling) place.nextSibling.remove();
    place?.remove();
  }

  function showFlash(text, failed = false) {
    Object.assign(byId("flash"), { textContent: text, className: failed ? "failed" : "" });
    clearTimeout(fading);
    fading = setTimeout(() => (byId("flash").textContent = ""), failed ? 20000 : 6000);
  }

  function indicate(state, why) {
    if (byId("live")) byId("live").textContent = byId("live").dataset.state = state;
    const since = `This page shows how things were at ${shownAt.toLocaleTimeString()}, and updates itself when it can.`;
    const text = why ? `${why} ${since}` : "";
    if (text !== byId("offline").textContent) Object.assign(byId("offline"), { textContent: text, hidden: !why });
  }

  async function load(url, options) {
    const number = ++latest;
    const response = await fetch(url, { signal: AbortSignal.timeout(30000), ...options });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { response, page, current: number === latest };
  }

  function show(page, answered = false) {
    const forms = () => [...document.querySelectorAll("main :is(form, li)[id]")].map((x) => x.id).join();
    const before = forms();
    const focused = document.activeElement;
    document.title = page.title;
    for (const id of ["nav", "main"]) morph(byId(id), page.getElementById(id));
    if (!focused.isConnected) byId("main").focus({ preventScroll: true });
    shownAt = new Date();
    if (answered || !forms().startsWith(before)) {
      document.body.className = "moved"; // see base.css
      clearTimeout(settling);
      settling = setTimeout(() => (document.body.className = ""), SETTLE_MS);
    }
    const flash = page.getElementById("flash").textContent;
    if (flash) showFlash(flash);
  }

  async function refresh() {
    // The server waits some seconds for its ledger before it gives up.
    const late = setTimeout(indicate, LATE_MS, "Offline", "duly is slow to answer.");
    try {
      const { response, page, current } = await load(location.href);
      if (response.status === 401) return location.reload();
      if (!response.ok) return indicate("Offline", `${page.querySelector("h1")?.textContent ?? "duly does not answer"}.`);
      if (current) show(page);
      indicate(paused ? "Paused" : "Live");
    } catch {
      indicate("Offline", "duly does not answer.");
    } finally {
      clearTimeout(late);
    }
  }

  // Follow a link or send a form. Return whether that worked; if not, the page stays as it is.
  async function go(url, options) {
    pending++;
    try {
      const { response, page, current } = await load(url, options);
      if (!response.ok) showFlash(page.getElementById("problem")?.textContent ?? `The server answered ${response.status}.`, true);
      if (!response.ok || !current) return response.ok;
      const target = new URL(response.url);
      if (target.pathname !== location.pathname) scrollTo(0, 0);
      if (target.href !== location.href) history.pushState(null, "", target);
      show(page, options?.method === "POST");
      return true;
    } catch {
      showFlash("duly did not answer. Look whether it took effect before you try again.", true);
      return false;
    } finally {
      pending--;
    }
  }

  async function tick() {
    const choosing = !getSelection().isCollapsed || document.querySelector("[name=run]:checked, [data-still]");
    if (!(paused || pending || choosing || document.hidden)) await refresh();
    setTimeout(tick, REFRESH_MS);
  }

  document.addEventListener("submit", async (event) => {
    const { target: form, submitter } = event;
    if (form.method !== "post" || "plain" in form.dataset) return;
    event.preventDefault();
    if (pending || (submitter?.dataset.confirm && !confirm(submitter.dataset.confirm))) return;
    form.ariaBusy = true;
    const body = new URLSearchParams(new FormData(form, submitter));
    if (await go(form.action, { method: "POST", body })) form.reset();
    form.ariaBusy = null;
  });

  document.addEventListener("click", async (event) => {
    const link = event.target.closest("a[data-stay]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    await go(link.getAttribute("href"));
    const panel = link.dataset.stay && byId(link.dataset.stay);
    const { top } = panel ? panel.getBoundingClientRect() : { top: 0 };
    if (top < 0 || top > innerHeight - 80) panel.scrollIntoView({ block: "nearest" });
  });

  document.addEventListener("change", ({ target }) => {
    if (!("all" in target.dataset)) return;
    for (const box of target.form.querySelectorAll("[name=run]")) box.checked = target.checked;
  });

  const withoutHash = () => location.href.split("#")[0];
  addEventListener("popstate", () => location.hash || location.replace(withoutHash()));

  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  remember("zone", zone);
  if (byId("flash").textContent) showFlash(byId("flash").textContent);
  if (document.body.dataset.zone) {
    byId("live").hidden = byId("theme").hidden = false;
    byId("live").addEventListener("click", () => indicate((paused = !paused) ? "Paused" : "Live"));
    byId("theme").addEventListener("click", () => {
      const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
      const root = document.documentElement.dataset;
      root.theme = (root.theme ?? system) === "dark" ? "light" : "dark";
      remember("theme", root.theme === system ? "" : root.theme);
    });
    setTimeout(tick, document.body.dataset.zone === zone ? REFRESH_MS : 0);
  }
}
