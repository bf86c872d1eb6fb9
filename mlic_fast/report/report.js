// Search, sorting and paging for the table of labels, and the large precision-recall plot.
// Every row is in the page already; only one page of them is laid out at a time.
const byId = (id) => document.getElementById(id);
const table = byId("table");
const body = table.tBodies[0];
const headers = [...table.tHead.rows[0].cells];
const pageSize = Number(table.dataset.pageSize);
const rows = [...body.rows].map((element) => {
  const [name, ...figures] = [...element.children].map((cell) => cell.textContent.trim());
  return { element, name, values: [name, ...figures.map((text) => parseFloat(text.replaceAll(",", "")))] };
});
const collator = new Intl.Collator(undefined, { numeric: true });
let page = 0;

function choose(row) {
  body.querySelector(".chosen")?.classList.remove("chosen");
  row?.element.classList.add("chosen");
  const path = row?.element.querySelector("path");
  byId("chosen").textContent = row?.name ?? "No label";
  byId("curve").setAttribute("d", path?.getAttribute("d") ?? "");
  const [, , , , precision, recall] = row?.values ?? [];
  byId("point").setAttribute("r", recall > 0 ? 1.7 : 0);
  byId("point").setAttribute("cx", 100 * recall || 0);
  byId("point").setAttribute("cy", 100 - 100 * precision || 0);
}

function show() {
  const query = byId("search").value.trim().toLowerCase();
  const found = rows.filter((row) => row.name.toLowerCase().includes(query));
  const start = page * pageSize;
  const shown = found.slice(start, start + pageSize);
  for (const row of shown) {
    row.element.hidden = false;
    row.element.onpointerenter = () => choose(row);
  }
  body.replaceChildren(...shown.map((row) => row.element));
  byId("others").replaceChildren(...[...body.querySelectorAll("path")].map((path) => path.cloneNode()));
  const [from, to, total] = [start + 1, start + shown.length, found.length].map((n) => n.toLocaleString("en"));
  byId("range").textContent = found.length ? `${from}–${to} of ${total}` : "No label matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = start + pageSize >= found.length;
  choose(shown[0]);
}

function sortBy(column) {
  const descending = headers[column].getAttribute("aria-sort") === "ascending";
  for (const header of headers) header.removeAttribute("aria-sort");
  headers[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  const sign = descending ? -1 : 1;
  rows.sort(({ values: { [column]: a } }, { values: { [column]: b } }) =>
    column === 0 ? sign * collator.compare(a, b) : isNaN(a) - isNaN(b) || sign * (a - b) || 0,
  );
  turnTo(0);
}

function turnTo(number) {
  page = number;
  show();
}

headers.forEach((header, column) => header.querySelector("button")?.addEventListener("click", () => sortBy(column)));
byId("search").oninput = () => turnTo(0);
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
byId("controls").hidden = rows.length <= pageSize;
byId("plot").hidden = false;
show();
