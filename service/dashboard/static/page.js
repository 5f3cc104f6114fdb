// Keeps a page up to date. While the server marks <main> as data-live, the page is fetched again, and each element
// marked data-region is replaced if it has changed. Everything else, such as a half-filled form, is left alone.

import { hasDraft } from "./drafts.js";

const SHORTEST_PAUSE_MS = 1000;
const FOCUSABLE = "a[href], button, input, summary, [tabindex]";

// A page that answers a refused form names its own address.
const address = document.querySelector("main").dataset.live || location.href.split("#")[0];
const regionsOf = (page) => [...page.querySelectorAll("[data-region]")];
// On a form, `.id` would be its input of that name.
const idOf = (region) => region.getAttribute("id");
const served = new Map(regionsOf(document).map((region) => [idOf(region), region.innerHTML]));

function identity(control) {
  return [control.tagName, control.getAttribute("href"), control.value, control.getAttribute("aria-label")].join();
}

function replaceRegion(region, fresh) {
  const focused = region.contains(document.activeElement) && identity(document.activeElement);
  const ticked = new Map([...region.querySelectorAll("input:checked")].map((box) => [identity(box), box]));
  const opened = [...region.querySelectorAll("details")].map((details) => details.open);
  region.replaceChildren(...fresh.childNodes);
  region.querySelectorAll("details").forEach((details, place) => (details.open = opened[place] ?? details.open));
  for (const box of region.querySelectorAll("input")) {
    if (ticked.delete(identity(box))) box.checked = true;
  }
  ticked.forEach((box) => keepTick(region, box));
  const controls = [...region.querySelectorAll(FOCUSABLE)];
  controls.find((control) => identity(control) === focused)?.focus({ preventScroll: true });
  showFirstError(region);
}

// Its row has left the list, so it moves next to the button that uses it.
function keepTick(region, box) {
  const label = Object.assign(document.createElement("label"), { className: "inline id" });
  label.append(box, box.value);
  (region.querySelector(".foot") ?? region).append(label);
}

function showFirstError(within) {
  const line = within.querySelector(".faulty");
  if (line && !location.hash.startsWith("#L")) line.closest(".listing").scrollTop = line.offsetTop - 120;
}

// Resolves to whether the page is still live.
async function refresh() {
  const response = await fetch(address);
  if (response.status >= 500 || response.status === 429) throw new Error(response.statusText);
  if (!response.ok) {
    if (hasDraft()) return true; // Leaving would lose it.
    location.replace(address); // Logged out, or what the page showed is gone: let the server say which.
    return false;
  }
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fresh of regionsOf(page)) {
    const [region, html] = [document.getElementById(idOf(fresh)), fresh.innerHTML];
    if (!region || served.get(idOf(fresh)) === html) continue;
    served.set(idOf(fresh), html);
    replaceRegion(region, fresh);
  }
  document.title = page.title;
  return page.querySelector("main[data-live]") !== null;
}

async function follow() {
  let pause = SHORTEST_PAUSE_MS;
  for (let live = true; live; ) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) continue;
    const started = performance.now();
    let answered = true;
    try {
      live = await refresh();
    } catch {
      answered = false;
    }
    document.getElementById("offline").hidden = answered;
    // A page that is slow to make is asked for less often, since the server may be timing kernels on the same cores.
    pause = Math.max(SHORTEST_PAUSE_MS, 10 * (performance.now() - started));
  }
}

showFirstError(document);
if (document.querySelector("main[data-live]")) follow();
