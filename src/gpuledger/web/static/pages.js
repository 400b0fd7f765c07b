// Draws the charts, closes popovers, and loads the sections that were not ready, for which there is also a link.
"use strict";

const dark = matchMedia("(prefers-color-scheme: dark)");

function fitPhone(data, layout) {
  if (layout.xaxis.type === "date") layout.xaxis.nticks = 4;
  if (layout.legend && data.length > 3) layout.height += 70;
  // The names of cards would leave the heatmap no room. A tap still shows them.
  if (data[0]?.type === "heatmap" && layout.xaxis.type === "date") layout.yaxis.visible = false;
}

// A click on a heatmap's cell, or on the name of its row, leads to the row's page.
function linkRows(chart, names, addresses) {
  chart.classList.add("linked");
  chart.on("plotly_click", ({ points }) => location.assign(addresses[points[0].pointIndex[0]]));
  chart.addEventListener("click", ({ target }) => {
    const row = names.indexOf(target.closest(".ytick text")?.dataset.unformatted);
    if (row >= 0) location.assign(addresses[row]);
  });
}

async function draw() {
  const style = getComputedStyle(document.body);
  for (const chart of document.querySelectorAll(".chart")) {
    const { data, layout, rowLinks } = JSON.parse(chart.nextElementSibling.textContent);
    layout.font = { ...layout.font, family: style.fontFamily, color: style.getPropertyValue("--soft") };
    // Under a finger, a drag has to scroll the page.
    if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
    if (chart.clientWidth < 480) fitPhone(data, layout);
    // Without a height of its own, a chart collapses when the window is resized or the phone is turned.
    chart.style.height = `${layout.height}px`;
    await Plotly.react(chart, data, layout, { responsive: true, displayModeBar: false, showTips: false });
    if (rowLinks && !chart.classList.contains("linked")) linkRows(chart, data[0].y, rowLinks);
    chart.classList.add("drawn");
  }
}

function fail(message) {
  for (const pending of document.querySelectorAll(".pending")) {
    pending.classList.remove("loading");
    pending.querySelector("h3").textContent = message;
  }
}

// Only what differs is replaced, so that the reader keeps the focus and whatever is open.
async function complete() {
  const link = document.querySelector(".pending a");
  if (!link) return;
  const main = document.querySelector("main");
  const shown = new Map([...main.children].map((part) => [part.outerHTML, part]));
  for (const pending of document.querySelectorAll(".pending")) pending.classList.add("loading");
  const reply = await fetch(link.href);
  // The session has ended.
  if (reply.redirected) return location.reload();
  const whole = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (!reply.ok) return fail(whole.querySelector("#message")?.textContent ?? reply.statusText);
  const parts = [...whole.querySelector("main").children].map((part) => shown.get(part.outerHTML) ?? part);
  for (const part of [...main.children]) if (!parts.includes(part)) part.remove();
  parts.forEach((part, place) => main.children[place] === part || main.insertBefore(part, main.children[place] ?? null));
  document.title = whole.title;
  await draw();
}

// The service posts a confirmation only once anyway. But a second click would drop the page with a new token's secret.
for (const form of document.querySelectorAll("form[data-once]")) {
  let sentAt = -Infinity;
  form.addEventListener("submit", (event) => {
    if (event.timeStamp - sentAt < 10_000) event.preventDefault();
    else sentAt = event.timeStamp;
    // Going back then opens the form, where the browser would show an error and offer to send the preview again.
    history.replaceState(null, "", location.href);
  });
}

function openPopovers() {
  return document.querySelectorAll("details[open]:has(> .popover)");
}

document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  for (const popover of openPopovers()) {
    popover.open = false;
    popover.querySelector("summary").focus();
  }
});
document.addEventListener("click", ({ target }) => {
  for (const popover of openPopovers()) if (!popover.contains(target)) popover.open = false;
});

complete().catch(() => fail("The service did not answer"));
draw();
dark.addEventListener("change", draw);
