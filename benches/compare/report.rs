//! The table and the chart, from the log of a run.

use crate::measure::{Record, median};
use crate::support::{read, write};

/// Our subjects' columns, each with its colour in the chart.
const COLUMNS: [(&str, &str); 3] =
    [("Root's mount", "#1f6fb2"), ("A user's mount", "#e08a1e"), ("No mount", "#3a9a5c")];

/// The median of the rounds' ratios to the peer, and the table's cell with their range.
fn summarise(peer: &[f64], ours: &[f64]) -> (f64, String) {
    let mut ratios: Vec<f64> = peer.iter().zip(ours).map(|(peer, ours)| ours / peer).collect();
    ratios.sort_by(f64::total_cmp);
    let (least, most, middle): (f64, f64, f64) = (ratios[0], ratios[ratios.len() - 1], median(ratios));
    (middle, format!("**{middle:.2}** ({least:.2}–{most:.2})"))
}

pub fn write_all(directory: &str) {
    let columns: String = COLUMNS.map(|(name, _)| name).join(" | ");
    let mut table: String =
        format!("| Work | Against | Its time | Rounds | {columns} |\n|---|---|---|---|---|---|---|\n");
    let mut figures: String = "| Figure | Value |\n|---|---|\n".into();
    let (mut bars, mut resident): (Vec<(String, Vec<f64>)>, f64) = (Vec::new(), 0.0);
    for record in read(format!("{directory}/log")).lines().flat_map(serde_json::from_str) {
        match record {
            Record::Comparison { work, peer, seconds } => {
                let (theirs, ours) = seconds.split_first().unwrap();
                let (ratios, mut cells): (Vec<f64>, Vec<String>) =
                    ours.iter().map(|ours| summarise(theirs, ours)).unzip();
                cells.resize(COLUMNS.len(), String::new());
                let (time, rounds): (f64, usize) = (median(theirs.clone()), theirs.len());
                table += &format!("| {work} | {peer} | {time:.1} s | {rounds} | {} |\n", cells.join(" | "));
                bars.push((work.replace('`', ""), ratios));
            }
            Record::Figure { name, value } if name == "resident" => resident = resident.max(value.parse().unwrap()),
            Record::Figure { name, value } => figures += &format!("| {name} | {value} |\n"),
        }
    }
    if resident > 0.0 {
        figures += &format!("| The most memory that a mount's server had resident | {:.0} MiB |\n", resident / 1024.0);
    }
    write(format!("{directory}/table.md"), format!("{table}\n{figures}"));
    write(format!("{directory}/performance.svg"), chart(&bars));
}

fn chart(bars: &[(String, Vec<f64>)]) -> String {
    let (left, height): (f64, usize) = (300.0, 70 + 44 * bars.len());
    let scale: f64 = 300.0 / bars.iter().flat_map(|(_, ratios)| ratios).copied().fold(1.0, f64::max);
    let text =
        |x: f64, y: usize, style: &str, words: &str| format!("<text x='{x:.0}' y='{y}' {style}>{words}</text>\n");
    let mut svg: String = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='650' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    svg += &text(10.0, 20, "font-weight='bold'", "Time as a multiple of the peer's");
    for (index, (name, colour)) in COLUMNS.into_iter().enumerate() {
        svg += &text(left + 110.0 * index as f64, 20, &format!("fill='{colour}'"), &format!("■ {name}"));
    }
    svg += &format!("<path d='M{:.0} 32V{}' stroke='#888' stroke-dasharray='3'/>\n", left + scale, height - 28);
    svg += &text(left + scale, height - 14, "text-anchor='middle'", "the peer");
    for (row, (label, ratios)) in bars.iter().enumerate() {
        svg += &text(left - 8.0, 62 + 44 * row, "text-anchor='end'", label);
        for (index, ratio) in ratios.iter().enumerate() {
            let (y, width): (usize, f64) = (40 + 44 * row + 12 * index, ratio * scale);
            svg += &format!("<rect x='{left}' y='{y}' width='{width:.0}' height='11' fill='{}'/>\n", COLUMNS[index].1);
            svg += &text(left + width + 4.0, y + 10, "font-size='11'", &format!("{ratio:.2}"));
        }
    }
    svg + "</svg>\n"
}
