// The page: which test is open, and the overview's sorting and filtering.

const overview = document.querySelector(".overview");
const tests = [...document.querySelectorAll(".test")];
const reportTitle = document.title;
let overviewScrollPx = 0;

// Tests are in order, worst first, so a bare name finds the worst that bears it.
function findTest(wanted) {
  return (
    tests.find(({ id }) => id === wanted) ??
    tests.find(({ id }) => id.startsWith(`${wanted}-`))
  );
}

function route() {
  const test = findTest(location.hash.slice(1));
  for (const other of tests) other.classList.toggle("open", other === test);
  overview.hidden = Boolean(test);
  document.title = test ? `${test.querySelector("h2").textContent} · ${reportTitle}` : reportTitle;
  scrollTo(0, test ? 0 : overviewScrollPx);
  const viewer = test?.querySelector(".viewer");
  if (viewer && !viewer.dataset.state) openViewer(viewer, test.id);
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
    root.timeline.draw();
    status.remove();
    root.dataset.state = "ready";
  } catch (error) {
    status.textContent = `This browser could not open the timeline: ${error}`;
    root.dataset.state = "failed";
    throw error;
  }
}

function connectFilters(table) {
  const buttons = [...overview.querySelectorAll("[data-filter]")];
  const search = overview.querySelector("input");
  const rows = [...table.tBodies[0].rows];

  function filter() {
    const chosen = buttons.filter((b) => b.getAttribute("aria-pressed") === "true").map((b) => b.dataset.filter);
    const words = search.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = row.textContent.toLowerCase();
      const hasVerdict = !chosen.length || chosen.includes(row.dataset.verdict);
      row.hidden = !hasVerdict || !words.every((word) => text.includes(word));
    }
    overview.querySelector(".no-match").hidden = rows.some((row) => !row.hidden);
  }

  search.addEventListener("input", filter);
  for (const button of buttons) {
    button.addEventListener("click", () => {
      button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
      filter();
    });
  }
}

function connectSorting(table) {
  const byText = new Intl.Collator("en", { numeric: true }).compare;
  for (const button of table.tHead.querySelectorAll("button")) {
    const heading = button.parentElement;
    const column = heading.cellIndex;
    button.addEventListener("click", () => {
      const before = heading.getAttribute("aria-sort");
      // Figures start with the largest; the verdict and the name, from the top.
      const ascending = before ? before === "descending" : column < 2;
      const sign = ascending ? 1 : -1;
      table.querySelector("[aria-sort]").removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      const rows = [...table.tBodies[0].rows].sort((first, second) => {
        const [a, b] = [first.cells[column], second.cells[column]];
        if (!("key" in a.dataset)) return sign * byText(a.textContent, b.textContent);
        // A missing figure goes last, in either direction.
        if (!a.dataset.key || !b.dataset.key) return !a.dataset.key - !b.dataset.key;
        return sign * (a.dataset.key - b.dataset.key);
      });
      table.tBodies[0].append(...rows);
    });
  }
}

const results = overview.querySelector(".results");
if (results) {
  connectFilters(results);
  connectSorting(results);
}
overview.addEventListener("click", () => (overviewScrollPx = scrollY));
// A report of one trace or one comparison has nothing to choose from.
const opensAlone = tests.length === 1 && document.body.dataset.single !== undefined;
if (opensAlone && !location.hash) location.replace(`#${tests[0].id}`);
history.scrollRestoration = "manual";
addEventListener("hashchange", route);
route();
