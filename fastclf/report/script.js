const SLACK = 1e-12; // so that 4 / 5 reaches a target of 0.8
const NAMES = { recall: "Recall", precision: "precision", f1: "F1", fpr: "FPR", selected: "share selected" };
const count = (value) => value.toLocaleString("en", value < 1 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 2 });
const rate = (value) => (Number.isNaN(value) ? "undefined" : value.toFixed(4));

for (const form of document.querySelectorAll(".slider")) {
  const { at, tp, fp } = JSON.parse(form.querySelector("script").textContent);
  const [positives, negatives] = [tp.at(-1), fp.at(-1)];
  const { stop, rate: kind, goal, problem } = form.elements;
  const stops = at.map((_, i) => ({
    recall: tp[i] / positives,
    precision: tp[i] / (tp[i] + fp[i]),
    f1: (2 * tp[i]) / (tp[i] + fp[i] + positives),
    fpr: fp[i] / negatives,
    selected: (tp[i] + fp[i]) / (positives + negatives),
  }));

  // The stop that fastclf's operating point of the same name gives, or -1. Stops run strictest first.
  const meeting = (name, target) => {
    const atLeast = (s) => s[name] >= target * (1 - SLACK);
    const atMost = (s) => s[name] <= target * (1 + SLACK);
    if (name === "recall") return stops.findIndex(atLeast);
    const last = stops.findLastIndex(name === "precision" ? atLeast : atMost);
    return name === "selected" ? last : tp.indexOf(tp[last]);
  };

  const show = () => {
    const i = stop.valueAsNumber, s = stops[i];
    const texts = {
      at: at[i],
      tp: count(tp[i]),
      fp: count(fp[i]),
      fn: count(positives - tp[i]),
      tn: count(negatives - fp[i]),
      rates: Object.entries(NAMES).map(([name, title]) => `${title}\u00a0${rate(s[name])}`).join(", "),
    };
    for (const place of form.querySelectorAll("[data-show]")) place.textContent = texts[place.dataset.show];
    stop.setAttribute("aria-valuetext", `${at[i]}. ${texts.rates}`);
  };

  form.addEventListener("input", ({ target }) => {
    if (target === stop) goal.value = "";
    problem.value = goal.validity.valid ? "" : "A target is a share from 0 to 1.";
    if (goal.value && goal.validity.valid) {
      const found = meeting(kind.value, goal.valueAsNumber);
      if (found < 0) problem.value = "No stop meets that target.";
      else stop.value = found;
    }
    show();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", show); // after Back, a browser may have moved the thumb
  form.querySelector(".controls").hidden = false;
}

// Each chart has unseen points whose labels give their values. Show the one nearest the pointer.
const tip = document.getElementById("tip");
for (const svg of document.querySelectorAll("figure svg")) {
  const points = [...svg.querySelectorAll(".role-mark path[opacity='0']")];
  let shown;
  const show = (point) => {
    shown?.setAttribute("opacity", 0);
    (shown = point)?.setAttribute("opacity", 1);
    tip.hidden = !point;
  };
  const follow = ({ clientX: x, clientY: y }) => {
    const distances = points.map((point) => {
      const box = point.getBoundingClientRect();
      return Math.hypot(box.x + box.width / 2 - x, box.y + box.height / 2 - y);
    });
    const least = Math.min(...distances);
    show(least < 40 ? points[distances.indexOf(least)] : undefined);
    if (!shown) return;
    tip.textContent = shown.getAttribute("aria-label").replaceAll(", ", "\n");
    tip.style.borderColor = shown.getAttribute("fill");
    tip.style.left = `${Math.max(0, Math.min(x + 14, document.documentElement.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y > tip.offsetHeight + 14 ? y - tip.offsetHeight - 14 : y + 14}px`;
  };
  for (const point of points) point.setAttribute("aria-hidden", true);
  svg.addEventListener("pointermove", follow);
  svg.addEventListener("pointerdown", follow);
  svg.addEventListener("mouseleave", () => show());
  addEventListener("scroll", () => show());
}
