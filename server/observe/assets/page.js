// Keeps the page fresh in place, and says so when it cannot. The server does all the rendering.
"use strict";

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 10000;
let updated = new Date();

// Replacing the page would take away what the reader is typing or copying.
function readerIsBusy() {
  const focused = document.activeElement;
  return !getSelection().isCollapsed || (focused && focused.tagName === "INPUT");
}

// Returns why the page was left as it is, or nothing.
async function refresh() {
  let response, text;
  try {
    // Not location.href: fetch refuses an address that holds a password.
    const address = location.origin + location.pathname + location.search;
    response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await response.text();
  } catch {
    return "The coordinator does not answer.";
  }
  const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("page");
  if (!fresh) return `The coordinator answers with status ${response.status}.`;
  if (readerIsBusy()) return "Paused while you type or select.";

  const shown = document.getElementById("page");
  const links = [...shown.querySelectorAll("a")];
  const focused = links.indexOf(document.activeElement);
  const offsets = [...shown.querySelectorAll(".scroll")].map((table) => table.scrollLeft);
  shown.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((table, i) => (table.scrollLeft = offsets[i] ?? 0));
  fresh.querySelectorAll("a")[focused]?.focus({ preventScroll: true });
  updated = new Date();
}

async function keepFresh() {
  if (!document.hidden) {
    const problem = await refresh();
    const banner = document.getElementById("stale");
    banner.hidden = !problem;
    banner.textContent = problem ? `${problem} This is how it was at ${updated.toLocaleTimeString()}.` : "";
  }
  setTimeout(keepFresh, INTERVAL_MS);
}

setTimeout(keepFresh, INTERVAL_MS);
