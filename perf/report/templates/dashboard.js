const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const chosen = (name) => document.getElementById(name).value;
let tab = "targets";

function update() {
  for (const button of all("[data-show]")) {
    button.setAttribute("aria-pressed", button.dataset.show === tab);
  }
  for (const view of all("[data-hardware]")) {
    view.hidden = view.dataset.hardware !== chosen("hardware") || !view.querySelector(`[data-tab="${tab}"]`);
  }
  for (const section of all("section")) {
    section.hidden = section.dataset.tab !== tab;
    const items = all("[data-family]", section);
    if (!section.querySelector(".none")) continue;
    for (const item of items) {
      item.hidden = ["family", "dtype"].some((by) => chosen(by) && chosen(by) !== item.dataset[by]);
    }
    const shown = items.filter((item) => !item.hidden);
    section.querySelector(".none").hidden = shown.length > 0;
    for (const table of all(":scope > table", section)) table.hidden = shown.length === 0;
    for (const tally of all(".tally", section)) {
      const count = (outcome) => shown.filter((row) => row.querySelector(`[data-outcome="${outcome}"]`)).length;
      tally.textContent = ["met", "missed", "not measured"].map((each) => `${count(each)} ${each}`).join(", ");
    }
  }
}

for (const button of all("[data-show]")) {
  button.onclick = () => {
    tab = button.dataset.show;
    update();
  };
}
for (const select of all("select")) select.onchange = update;
for (const row of all(".summary")) {
  row.onclick = () => row.classList.toggle("open");
  row.onkeydown = (event) => event.key === "Enter" && row.click();
}
update();
