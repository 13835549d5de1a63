//! The table and the chart, from the log of a run.

use crate::measure::{Record, Sample, Table, median};
use crate::support::{read, write};

/// Each round's time, as a multiple of the peer's in that round.
fn ratios(peer: &[Sample], ours: &[Sample], of: fn(&Sample) -> f64) -> Vec<f64> {
    peer.iter().zip(ours).map(|(peer, ours)| of(ours) / of(peer)).collect()
}

fn cell(peer: &[Sample], ours: &[Sample]) -> String {
    let wall: Vec<f64> = ratios(peer, ours, |sample| sample.seconds);
    let (least, most): (f64, f64) =
        (wall.iter().copied().fold(f64::MAX, f64::min), wall.iter().copied().fold(0.0, f64::max));
    let (ratio, cpu): (f64, f64) = (median(wall), median(ratios(peer, ours, |sample| sample.cpu)));
    let range: String = if peer.len() > 1 { format!(" ({least:.2}–{most:.2})") } else { String::new() };
    format!("**{ratio:.2}**{range}, CPU {cpu:.2}")
}

/// Empty if there is no earlier build.
fn change_row(work: &str, ours: &[Vec<Sample>], earlier: &[Vec<Sample>]) -> String {
    let Some(rounds) = earlier.first().map(Vec::len) else { return String::new() };
    let cells: Vec<String> = earlier.iter().zip(ours).map(|(then, now)| cell(then, now)).collect();
    format!("| {work} | {rounds} | {} |\n", cells.join(" | "))
}

pub fn write_all(directory: &str) {
    let records: Vec<Record> =
        read(format!("{directory}/log")).lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let heading: &str =
        "| Work | Against | Its median | Rounds | Passthrough | Fallback |\n|---|---|---|---|---|---|\n";
    let alone: &str = "| Work | Against | Its median | Rounds | No mount |\n|---|---|---|---|---|\n";
    let mut tables: [String; 3] = [heading, alone, heading].map(str::to_owned);
    let mut figures: String = "| Figure | Value |\n|---|---|\n".into();
    let mut changes = String::new();
    let mut bars: Vec<(String, Vec<f64>)> = Vec::new();
    let mut resident: f64 = 0.0;
    for record in records {
        match record {
            Record::Comparison { table, work, peer, samples, earlier } => {
                let (theirs, ours) = samples.split_first().unwrap();
                changes += &change_row(&work, ours, &earlier);
                let mut cells: Vec<String> = ours.iter().map(|ours| cell(theirs, ours)).collect();
                cells.resize(if table == Table::WrapperAlone { 1 } else { 2 }, String::new());
                let seconds: f64 = median(theirs.iter().map(|sample| sample.seconds).collect());
                tables[table as usize] +=
                    &format!("| {work} | {peer} | {seconds:.2} s | {} | {} |\n", theirs.len(), cells.join(" | "));
                let medians = ours.iter().map(|ours| median(ratios(theirs, ours, |sample| sample.seconds)));
                if table == Table::WrapperAndMount {
                    bars.push((work.replace('`', ""), medians.collect()));
                }
            }
            Record::Change { work, ours, earlier } => changes += &change_row(&work, &ours, &earlier),
            Record::Figure { name, value } if name == "resident" => resident = resident.max(value.parse().unwrap()),
            Record::Figure { name, value } => figures += &format!("| {name} | {value} |\n"),
        }
    }
    if resident > 0.0 {
        figures += &format!("| The most that a server had resident | {:.0} MiB |\n", resident / 1024.0);
    }
    if !changes.is_empty() {
        figures += "\n| Against the earlier build | Rounds | Passthrough | Fallback |\n|---|---|---|---|\n";
        figures += &changes;
    }
    write(format!("{directory}/table.md"), format!("{}\n{figures}", tables.join("\n")));
    write(format!("{directory}/performance.svg"), chart(&bars));
}

/// It shows the wrapper's comparisons.
fn chart(bars: &[(String, Vec<f64>)]) -> String {
    const COLOURS: [&str; 2] = ["#1f6fb2", "#e08a1e"];
    let (left, height): (f64, usize) = (300.0, 70 + 32 * bars.len());
    let scale: f64 = 300.0 / bars.iter().flat_map(|(_, ratios)| ratios).copied().fold(1.0, f64::max);
    let text =
        |x: f64, y: usize, style: &str, words: &str| format!("<text x='{x:.0}' y='{y}' {style}>{words}</text>\n");
    let mut svg: String = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='650' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    svg += &text(10.0, 20, "font-weight='bold'", "Time as a multiple of the peer's");
    for (index, name) in ["passthrough", "fallback"].into_iter().enumerate() {
        svg += &text(left + 110.0 * index as f64, 20, &format!("fill='{}'", COLOURS[index]), &format!("■ {name}"));
    }
    svg += &format!("<path d='M{:.0} 32V{}' stroke='#888' stroke-dasharray='3'/>\n", left + scale, height - 28);
    svg += &text(left + scale, height - 14, "text-anchor='middle'", "the peer");
    for (row, (label, ratios)) in bars.iter().enumerate() {
        svg += &text(left - 8.0, 56 + 32 * row, "text-anchor='end'", label);
        for (index, ratio) in ratios.iter().enumerate() {
            let (y, width): (usize, f64) = (40 + 32 * row + 12 * index, ratio * scale);
            svg += &format!("<rect x='{left}' y='{y}' width='{width:.0}' height='11' fill='{}'/>\n", COLOURS[index]);
            svg += &text(left + width + 4.0, y + 10, "font-size='11'", &format!("{ratio:.2}"));
        }
    }
    svg + "</svg>\n"
}
