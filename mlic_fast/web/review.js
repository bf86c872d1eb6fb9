// The page shows only what the server has said. Names reach it as text, and never as markup.
const $ = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const WORDS = { yes: "Yes", no: "No", unknown: "?" };
const flipped = (card) => (card.answer === "yes" ? "no" : "yes");

let start, screen, glance, large = null, skipped = 0, turn = Promise.resolve(), leaving = false;

async function ask(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The command has ended, so this was not saved. Start it again, and open the address that it prints.");
  });
  if ([404, 405].includes(response.status)) throw new Error("This page is from an earlier review, so this was not saved. Reload it.");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

// Actions run one after another, so that quick keys keep their order. One that was meant for a screen
// which has gone meanwhile is dropped, as is any behind a failure.
function act(action, { leaves = false } = {}) {
  if (leaving) return;
  leaving = leaves;
  const own = turn = turn.then(action).then(() => { $("error").hidden = true; });
  own.catch((error) => {
    large = null;
    $("large").close();
    Object.assign($("error"), { hidden: false, textContent: error.message });
  }).finally(() => {
    if (turn === own) [turn, leaving] = [Promise.resolve(), false];
  });
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function about(card) {
  const source = card.doubted ? "doubted" : { saved: "saved", given: "labelled", guess: "guess" }[card.source];
  return `${source} · ${card.score.toFixed(2)}`;
}

function figureOf(card, at) {
  const figure = $("card").content.firstElementChild.cloneNode(true);
  figure.querySelector("img").src = `${start.api}/pictures/small/${card.row}`;
  figure.querySelector(".name").textContent = figure.title = card.name;
  figure.querySelector(".flip").setAttribute("aria-label", card.name);
  figure.querySelector(".flip").onclick = () => act(() => save([screen.cards[at]], flipped));
  figure.querySelector(".view").onclick = () => act(() => enlarge(screen.cards[at]));
  return figure;
}

function show(next) {
  const places = (each) => JSON.stringify([each?.label, each?.cards.map((card) => card.row)]);
  if (places(next) !== places(screen)) {
    $("cards").replaceChildren(...next.cards.map(figureOf));
    $("cards").querySelector(".flip")?.focus({ preventScroll: true });
    scrollTo(0, 0);
    $("accept").disabled = true;  // a second press or click would accept a screen that nobody saw
    clearTimeout(glance);
    glance = setTimeout(() => { $("accept").disabled = !screen.cards.length; }, 400);
  }
  screen = next;
  screen.cards.forEach((card, at) => {
    const figure = $("cards").children[at];
    figure.className = `${card.answer} ${card.source}${card.doubted ? " doubted" : ""}`;
    figure.querySelector(".flip").setAttribute("aria-pressed", card.answer === "unknown" ? "mixed" : card.answer === "yes");
    figure.querySelector(".answer").textContent = WORDS[card.answer];
    figure.querySelector(".about").textContent = about(card);
  });
  const name = element("b", "");
  name.append(element("bdi", start.labels[screen.label]));
  $("question").replaceChildren("Which pictures show ", name, "?");
  $("accept").firstChild.textContent = $("answered").checked ? "Next " : "Accept ";
  $("empty").hidden = screen.cards.length > 0;
  $("empty").textContent = whyEmpty();
  showProgress(screen);
}

function whyEmpty() {
  if (screen.scoring) return "Scoring the pictures…";
  if ($("answered").checked) return "There are no more answers for this label. Choose another in the list.";
  if ($("label").value) return "Every picture has an answer for this label. Choose another in the list.";
  return "Every picture has all its answers. Press Ctrl-C in the terminal, which then says how to learn from them.";
}

function showProgress({ counts, answers, can_undo, scoring, scored, pictures, failure }) {
  const state = failure || (scoring ? `Scored ${count(scored)} of ${count(pictures)} pictures so far.` : "");
  const own = `This label has ${count(counts.yes)} yes and ${count(counts.no)} no.`;
  $("status").textContent = `${count(answers)} answer${answers === 1 ? "" : "s"} saved in ${start.table}. ${own} ${state}`;
  $("undo").disabled = !can_undo;
  screen.scoring = scoring;
}

async function next() {
  const query = new URLSearchParams(), answered = $("answered").checked;
  if ($("label").value) query.set("label", $("label").value);
  if (answered) query.set("answered", skipped);
  show(await ask(`${start.api}/screen?${query}`));
  if (answered) $("label").value = screen.label;
}

async function save(cards, answerOf, accepts = false) {
  const answers = cards.map((card) => ({ row: card.row, label: card.label, answer: answerOf(card) }));
  show(await ask(`${start.api}/answers`, { label: screen.label, rows: screen.cards.map((card) => card.row), answers, accepts }));
  if (large) await enlarge(large);
}

async function accept() {
  const open = screen.cards.filter((card) => card.source !== "saved");
  if (open.length) await save(open, (card) => card.answer, true);
  skipped += screen.cards.length;
  await next();
}

async function undo() {
  show(await ask(`${start.api}/undo`, {}));
  if (large) await enlarge(large);
}

async function enlarge(picture) {
  const cards = await ask(`${start.api}/labels/${picture.row}?label=${picture.label}`);
  const before = large?.row === picture.row ? large.labels : [], focus = [...$("labels").children].indexOf(document.activeElement);
  const rank = (card) => (before.includes(card.label) ? before.indexOf(card.label) : before.length);
  cards.sort((a, b) => rank(a) - rank(b));  // an answer moves no button
  large = { ...picture, cards, labels: cards.map((card) => card.label) };
  $("file").textContent = picture.name;
  if (!before.length) $("photo").src = `${start.api}/pictures/large/${picture.row}`;
  $("labels").replaceChildren(...cards.map((card, at) => {
    const button = element("button", "", card.answer);
    button.append(element("b", WORDS[card.answer]), element("bdi", start.labels[card.label]), element("small", about(card)));
    button.setAttribute("aria-pressed", card.answer === "yes");
    button.onclick = () => act(() => large && save([large.cards[at]], flipped));
    return button;
  }));
  $("places").replaceChildren(...cards.filter((card, at) => card.where.length && (!at || card.answer === "yes")).map((card) => {
    const place = element("bdi", start.labels[card.label]), [x, y] = card.where.map((share) => 100 * share);
    Object.assign(place.style, { left: `${x}%`, top: `${y}%`, transform: `translate(-${x}%, -${y}%)` });
    return place;
  }));
  if (!$("large").open) $("large").showModal();
  $("labels").children[before.length ? Math.max(focus, 0) : 0].focus();
}

const unsure = (card) => card && act(() => save([card], () => "unknown"));

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), isUndo = key === "z" && (event.ctrlKey || event.metaKey);
  if (!screen || event.target.tagName === "SELECT" || (!isUndo && (event.ctrlKey || event.metaKey || event.altKey))) return;
  const buttons = [...($("large").open ? $("labels").children : $("cards").querySelectorAll(".flip"))];
  const at = buttons.indexOf(document.activeElement), card = (large ?? screen).cards[at];
  const across = large ? 1 : getComputedStyle($("cards")).gridTemplateColumns.split(" ").length;
  const step = { arrowleft: -1, arrowright: 1, arrowup: -across, arrowdown: across }[key];
  const isOnControl = at < 0 && event.target.tagName === "BUTTON";
  if (large && ["arrowleft", "arrowright"].includes(key)) {
    const other = screen.cards[screen.cards.findIndex((each) => each.row === large.row) + step];
    if (other) act(() => enlarge(other));
  } else if (step) {
    $("cards").classList.add("keys");
    buttons[at < 0 ? 0 : at + step]?.focus();
  } else if (key === "enter" && !isOnControl) {
    if (!event.repeat) $(large ? "close" : "accept").click();
  } else if (key === "u" || isUndo) $("undo").click();
  else if (key === "x") unsure(card);
  else if (key === "v") large ? $("large").close() : card && act(() => enlarge(card));
  else return;
  event.preventDefault();
});
$("accept").onclick = () => act(accept, { leaves: true });
$("undo").onclick = () => act(undo, { leaves: true });
$("label").onchange = $("answered").onchange = () => act(() => { skipped = 0; return next(); }, { leaves: true });
$("unsure").onclick = () => unsure(large.cards[0]);
$("close").onclick = () => $("large").close();
$("large").onclose = () => { large = null; };
$("photo").onload = ({ target }) => target.style.setProperty("--shape", target.naturalWidth / target.naturalHeight);

act(async () => {
  start = await ask("/start");
  start.labels.forEach((name, label) => $("label").add(new Option(name, label)));
  await next();
}, { leaves: true });
setInterval(() => {
  if (!screen?.scoring || leaving) return;
  if (!screen.cards.length) act(next, { leaves: true });
  else ask(`${start.api}/progress/${screen.label}`).then(showProgress, () => {});
}, 1000);
