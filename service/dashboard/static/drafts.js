// Keeps what is typed and chosen in the form marked data-draft, whose value is the address of its page.

const MOST_FORM_BYTES = 15e6;
const STASH = "unsent draft";

const form = document.querySelector("form[data-draft]");
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
const hasFiles = () => form.elements.file.files.length > 0 || "kept" in form.elements;

export const hasDraft = () => form !== null && (form.elements.source.value.trim() !== "" || hasFiles());

function tell(within, tone, text, link) {
  within.querySelector(".told")?.remove();
  const notice = element("p", { className: `notice told ${tone}`, role: tone === "bad" ? "alert" : "status" });
  notice.append(text, ...(link ? [" ", element("a", { ...link, target: "_blank" })] : []));
  within.append(notice);
  notice.scrollIntoView({ block: "nearest" });
}

// The server would refuse the request unread, and the draft would be lost with it.
function isOversize() {
  const counted = [...new FormData(form).values()].filter((value) => !(value instanceof File && "anySize" in form.dataset));
  if (counted.reduce((sum, value) => sum + new Blob([value]).size, 0) < MOST_FORM_BYTES) return false;
  const field = form.elements.source;
  field.setCustomValidity("This is too much for a form. A source may have 2 MB.");
  field.reportValidity();
  form.addEventListener("input", () => field.setCustomValidity(""), { once: true });
  return true;
}

// Calls `send` once the server is known to take the form. The login may have ended, or been renewed in another tab.
async function whenLoggedIn(sent, send) {
  try {
    const key = (await parse(await fetch("/login"))).querySelector("[name=form_key]");
    if (!key) {
      const link = { href: "/login", textContent: "Log in" };
      return tell(sent, "bad", "Your login has ended. Your work stays here: renew it in a new tab, and send this again.", link);
    }
    sent.querySelector(".told")?.remove();
    sent.elements.form_key.value = key.value;
    await send();
  } catch {
    tell(sent, "bad", "The server is not answering. Your work stays here: send this again later.");
  }
}

// Sends another form of the page without leaving it.
async function sendAside(other) {
  const response = await fetch(other.action, { method: "POST", body: new FormData(other) });
  if (!response.ok) {
    tell(other, "bad", (await parse(response)).querySelector("[role=alert]")?.textContent ?? response.statusText);
  } else if (other.dataset.aside) {
    tell(other, "good", other.dataset.aside, { href: response.url, textContent: "Follow it in a new tab" });
  }
}

function stash() {
  const fields = [...new FormData(form)].filter(([name, value]) => typeof value === "string" && name !== "form_key");
  try {
    sessionStorage.setItem(STASH, JSON.stringify({ address: form.dataset.draft, fields }));
  } catch {
    // Without room for it, the page that refuses it still shows it.
  }
}

// A draft that met the login page, or another that has no form for it, returns to its own form.
function restore() {
  const draft = JSON.parse(sessionStorage.getItem(STASH));
  if (!draft) return;
  if (document.querySelector("[data-unsent]")) {
    sessionStorage.setItem(STASH, JSON.stringify({ ...draft, isUnsent: true }));
    document.querySelectorAll("[name=next]").forEach((next) => (next.value = draft.address));
    return;
  }
  if (draft.isUnsent && form?.dataset.draft !== draft.address) return;
  sessionStorage.removeItem(STASH);
  for (const [name, value] of draft.isUnsent ? draft.fields : []) {
    const field = form.elements[name];
    if (field) Object.assign(field, field.type === "checkbox" ? { checked: true } : { value });
  }
}

function submit(event) {
  const sent = event.target;
  if (sent === form && isOversize()) {
    event.preventDefault();
  } else if (sent === form && hasFiles()) {
    event.preventDefault();
    whenLoggedIn(form, () => form.submit());
  } else if (sent === form) {
    stash();
  } else if ("aside" in sent.dataset && hasDraft()) {
    event.preventDefault();
    whenLoggedIn(sent, () => sendAside(sent));
  }
}

document.addEventListener("submit", submit);
restore();
