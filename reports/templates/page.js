// The page: which test is open, and the overview's filters.

const overview = document.querySelector(".overview");
const tests = [...document.querySelectorAll(".test")];
const reportTitle = document.title;
let overviewScrollPx = 0;
let openTest = null;
let routedHash = null;

// Tests are in order, worst first, so a bare name finds the worst that bears it.
function findTest(wanted) {
  return (
    tests.find(({ id }) => id === wanted) ??
    tests.find(({ id }) => id.startsWith(`${wanted}-`))
  );
}

function route() {
  routedHash = location.hash;
  const [wanted, partName] = location.hash.slice(1).split("/");
  const left = openTest;
  const test = (openTest = findTest(wanted));
  for (const other of tests) other.classList.toggle("open", other === test);
  overview.hidden = Boolean(test);
  const missing = overview.querySelector(".missing");
  missing.hidden = !wanted || Boolean(test);
  missing.textContent = `This report has no test "${wanted}". The link may be from another run.`;
  document.title = test ? `${test.querySelector("h2").textContent} · ${reportTitle}` : reportTitle;
  scrollTo(0, wanted ? 0 : overviewScrollPx);
  const part = [...(test?.querySelectorAll("[data-part]") ?? [])].find(({ dataset }) => dataset.part === partName);
  part?.scrollIntoView();
  // What had the focus is hidden now, and the keyboard would start again from the top.
  const focused = part ?? test?.querySelector("h2") ?? (left && overview.querySelector(`a[href="#${left.id}"]`));
  focused?.focus({ preventScroll: Boolean(wanted) });
  watchOverflow(test ?? overview);
  const viewer = test?.querySelector(".viewer");
  if (viewer) viewer.opened ??= openViewer(viewer, test.id);
}

async function openViewer(root, stem) {
  root.dataset.state = "loading";
  const status = root.appendChild(element("p", "Unpacking the trace…", { className: "hint" }));
  try {
    const traces = await Promise.all([...root.querySelectorAll("script")].map(unpackTrace));
    root.append(document.querySelector(".viewer-parts").content.cloneNode(true));
    root.timeline = new Timeline(root, traces);
    connectControls(root.timeline);
    connectSharing(root, traces, stem);
    listLongestGaps(root.timeline);
    root.timeline.draw();
    status.remove();
    root.dataset.state = "ready";
  } catch (error) {
    status.textContent = `This browser could not open the timeline: ${error}`;
    root.dataset.state = "failed";
    throw error;
  }
}

async function showInTimeline({ trace, slice }) {
  const viewer = openTest.querySelector(".viewer");
  await viewer.opened;
  viewer.timeline.goTo(viewer.timeline.traces[trace].slices[slice]);
}

const timelineLinks = () => [...openTest.querySelectorAll("[data-slice]")];

// The jump gets an entry in the browser's history, so that Back returns to the table.
function followToTimeline(button) {
  history.replaceState({ link: timelineLinks().indexOf(button), scrollPx: scrollY }, "");
  history.pushState({ ...button.dataset }, "");
  showInTimeline(button.dataset);
}

function revisit({ state }) {
  // A move to another page is left to `route`.
  if (!state || !openTest || location.hash !== routedHash) return;
  if ("slice" in state) return showInTimeline(state);
  timelineLinks()[state.link]?.focus({ preventScroll: true });
  scrollTo(0, state.scrollPx);
}

// Any part of a test's name matches. The text beside it holds paths, so only its words' starts do.
function rowMatches(row, word) {
  const name = row.querySelector("a").textContent.toLowerCase();
  const beside = [...row.querySelectorAll(".badge, .tag, a + small")].map((part) => part.textContent);
  return name.includes(word) || ` ${beside.join(" ").toLowerCase()}`.includes(` ${word}`);
}

function connectFilters(table) {
  const buttons = [...overview.querySelectorAll("[data-filter]")];
  const search = overview.querySelector("input");
  const rows = [...table.tBodies[0].rows];

  function filter() {
    const chosen = buttons.filter((b) => b.getAttribute("aria-pressed") === "true").map((b) => b.dataset.filter);
    const words = search.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const hasVerdict = !chosen.length || chosen.includes(row.dataset.verdict);
      row.hidden = !hasVerdict || !words.every((word) => rowMatches(row, word));
    }
    overview.querySelector(".no-match").hidden = rows.some((row) => !row.hidden);
  }

  search.addEventListener("input", filter);
  search.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    search.value = "";
    filter();
  });
  for (const button of buttons) {
    button.addEventListener("click", () => {
      button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
      filter();
    });
  }
}

const results = overview.querySelector(".results");
if (results) connectFilters(results);
overview.addEventListener("click", () => (overviewScrollPx = scrollY));
document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-slice]");
  if (button) followToTimeline(button);
});
// A report of one trace or one comparison has nothing to choose from.
const opensAlone = tests.length === 1 && document.body.dataset.single !== undefined;
if (opensAlone && !location.hash) location.replace(`#${tests[0].id}`);
history.scrollRestoration = "manual";
addEventListener("hashchange", route);
addEventListener("popstate", revisit);
addEventListener("resize", () => watchOverflow(openTest ?? overview));
route();
