"""The README's chart."""


def draw(timings, path):
    """A bar for each median. Those far slower than sandboxd run off the edge, with their figure."""
    import matplotlib
    from matplotlib.figure import Figure

    ranked = sorted(timings.items(), key=lambda item: item[1].median)
    near = [t.median for _, t in ranked if t.median < 10 * timings["sandboxd"].median]
    edge = 1.6 * max(near)

    figure = Figure(figsize=(7, 0.9 + 0.36 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    for name, timing in ranked:
        ours, fits = name == "sandboxd", timing.median < edge
        axes.barh(name, min(timing.median, edge), 0.65, color="#1f6feb" if ours else "#c5ccd4")
        axes.text(
            min(timing.median, edge),
            name,
            f" {timing.median:.1f} ms" if fits else f"{timing.median:.0f} ms, off the scale → ",
            ha="left" if fits else "right",
            va="center",
            weight="bold" if ours else "normal",
        )
    axes.set_title("Median time to run /usr/bin/true (shorter is better)", loc="left", size=11)
    axes.set(xlim=(0, edge), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)

    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "sandboxd"}):
        figure.savefig(path, metadata={"Date": None})
    print(f"  chart: {path}")
