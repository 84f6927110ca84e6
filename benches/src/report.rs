//! The results, as a table, JSON or a plot.

use std::{fmt::Write, path::Path};

use anyhow::Result;
use plotters::prelude::*;
use serde::Serialize;

pub const ACTIVATION: &str = "CRD applied to ready, ms";
pub const HEAP: &str = "Live heap per object, B";
pub const SYNC_CPU: &str = "CPU from list through reconcile, µs per object";
pub const OPERATOR_CPU: &str = "Whole operator: CPU, s";
pub const OPERATOR_MEMORY: &str = "Whole operator: resident memory, MB";
pub const OPERATOR_SERVER_CPU: &str = "Whole operator: server's CPU, s";
pub const OPERATOR_PASSES: &str = "Whole operator: passes";
pub const EVENT_CPU: &str = "CPU per event through to the owner's key, µs";
pub const DISPATCH: &str = "Sleeping reconciles per CPU-second";
pub const GET: &str = "Decoded get, ns";

#[derive(Serialize)]
struct Row {
    figure: String,
    contender: String,
    /// In ascending order.
    samples: Vec<f64>,
}

impl Row {
    /// By nearest rank.
    fn percentile(&self, percent: usize) -> f64 {
        self.samples[(self.samples.len() * percent).div_ceil(100).max(1) - 1]
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    pub setting: String,
    rows: Vec<Row>,
}

fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

impl Report {
    pub fn add(&mut self, figure: &str, contender: &str, sample: f64) {
        let position = self
            .rows
            .iter()
            .position(|row| row.figure == figure && row.contender == contender)
            .unwrap_or_else(|| {
                let after_its_figure = self
                    .rows
                    .iter()
                    .rposition(|row| row.figure == figure)
                    .map_or(self.rows.len(), |last| last + 1);
                self.rows.insert(
                    after_its_figure,
                    Row { figure: figure.into(), contender: contender.into(), samples: Vec::new() },
                );
                after_its_figure
            });
        self.rows[position].samples.push(sample);
        self.rows[position].samples.sort_by(f64::total_cmp);
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn table(&self) -> String {
        let head = "| Figure | Contender | Median | Least | p99 | Runs |\n|---|---|--:|--:|--:|--:|";
        format!("{}\n\n{head}{}", self.setting, self.rows_from(0))
    }

    pub fn rows_from(&self, first: usize) -> String {
        let mut table = String::new();
        for (position, row) in self.rows.iter().enumerate().skip(first) {
            let figure =
                if position > 0 && self.rows[position - 1].figure == row.figure { "" } else { &row.figure };
            let [median, least, high] = [50, 0, 99].map(|percent| number(row.percentile(percent)));
            let _ = write!(
                table,
                "\n| {figure} | {} | {median} | {least} | {high} | {} |",
                row.contender,
                row.samples.len()
            );
        }
        table
    }

    /// One panel of bars, for the medians, per main figure of the whole operator.
    pub fn plot(&self, file: &Path) -> Result<()> {
        let canvas = SVGBackend::new(file, (1000, 310)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let font = |size: u32| ("sans-serif", size).into_text_style(&canvas);
        let figures = [OPERATOR_CPU, OPERATOR_MEMORY, OPERATOR_SERVER_CPU, OPERATOR_PASSES];
        for (panel, figure) in canvas.split_evenly((2, 2)).iter().zip(figures) {
            let rows: Vec<&Row> = self.rows.iter().filter(|row| row.figure == figure).collect();
            let longest = rows.iter().map(|row| row.percentile(50)).fold(f64::MIN_POSITIVE, f64::max);
            panel.draw_text(&format!("{figure} (less is better)"), &font(17), (12, 12))?;
            for (row, top) in rows.iter().zip((42..).step_by(25)) {
                let end = 171 + (row.percentile(50) / longest * 260.0) as i32;
                let colour = if row.contender.starts_with("dynwatch") {
                    RGBColor(31, 111, 235)
                } else {
                    RGBColor(160, 166, 173)
                };
                panel.draw_text(&row.contender, &font(15), (12, top + 3))?;
                panel.draw(&Rectangle::new([(170, top), (end, top + 18)], colour.filled()))?;
                panel.draw_text(&number(row.percentile(50)), &font(15), (end + 6, top + 3))?;
            }
        }
        Ok(canvas.present()?)
    }
}
