//! Renders a row's throughput as an SVG bar chart, on a linear scale from zero.

use lockusher::cli::bench::report::format_value;

use crate::{
    plan::{Row, System},
    results::Results,
};

const WIDTH: usize = 720;
const TOP: usize = 58;
const ROW_HEIGHT: usize = 30;
const BARS_START: f64 = 180.0;
const MAX_BAR_WIDTH: f64 = 360.0;

/// Returns `None` if fewer than two of the row's systems have results.
pub fn render_chart(row: &Row, results: &Results) -> Option<String> {
    let bars = row.systems.iter().filter_map(|&system| {
        let record = results.records.get(&row.case(system))?;
        let p99 = record.summarize(|report| report.p99_ms)?.median;
        Some((system, &record.label, record.summarize(|report| report.rate)?, p99))
    });
    let bars: Vec<_> = bars.collect();
    if bars.len() < 2 {
        return None;
    }
    let scale = MAX_BAR_WIDTH / bars.iter().map(|bar| bar.2.max).fold(1.0, f64::max);
    let (height, title) = (TOP + ROW_HEIGHT * bars.len() + 8, &row.title);
    // The white background keeps the chart legible on a dark page.
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="sans-serif" font-size="13" fill="#1f2328">
<title>{title}</title>
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="16" y="24" font-size="15" font-weight="bold">{title}</text>
<text x="16" y="43" font-size="12" fill="#59636e">Operations a second: the median, with a line from the slowest round to the fastest</text>
"##
    );
    for (index, (system, label, rate, p99)) in bars.into_iter().enumerate() {
        let colour = match system {
            System::Lockusher => "#0969da",
            System::EmptyCall | System::Multis => "#d1d9e0",
            _ => "#8c959f",
        };
        let label = label.replace('`', "");
        let [min, median, max] = [rate.min, rate.median, rate.max].map(|rate| rate * scale);
        svg += &format!(
            r##"<g transform="translate({BARS_START} {top})">
<text x="-10" y="15" text-anchor="end">{label}</text>
<rect width="{median:.1}" height="20" fill="{colour}"/>
<path d="M{min:.1} 10H{max:.1}" stroke="#1f2328"/>
<text x="{max:.1}" dx="8" y="15">{rate}<tspan dx="10" font-size="11" fill="#59636e">p99 {p99} ms</tspan></text>
</g>
"##,
            top = TOP + ROW_HEIGHT * index,
            rate = format_value(rate.median),
            p99 = format_value(p99),
        );
    }
    Some(svg + "</svg>\n")
}
