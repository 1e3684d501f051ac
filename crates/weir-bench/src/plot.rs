//! Figures against the number of Services, as one SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::figure::Figure;
use crate::proxy::Proxy;

/// A title, and the figure at each size.
pub type Panel<'a> = (&'a str, Vec<(u32, &'a Figure)>);

/// In the order of [`Proxy::ALL`]. They stay apart for the colour-blind.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(230, 159, 0), RGBColor(130, 130, 130)];

pub fn draw(path: &Path, panels: &[Panel]) -> Result<()> {
    let page = SVGBackend::new(path, (900, 640)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, (title, figures)) in page.split_evenly((2, 2)).iter().zip(panels) {
        let lines = Proxy::ALL.map(|proxy| {
            let point =
                |(size, figure): &(u32, &Figure)| Some((f64::from(*size), figure.value(proxy)?));
            Vec::from_iter(figures.iter().filter_map(point))
        });
        let span = |of: fn(&(f64, f64)) -> f64| {
            let all = || lines.iter().flatten().map(of);
            (all().fold(f64::MAX, f64::min), all().fold(0.0, f64::max))
        };
        let ((fewest, most), (low, high)) = (span(|point| point.0), span(|point| point.1));
        // From one power of ten to another, so that at least two have a label.
        let values = 10f64.powf(low.log10().floor())..10f64.powf(high.log10().ceil());
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(36)
            .y_label_area_size(48)
            .build_cartesian_2d((fewest / 1.5..most * 1.5).log_scale(), values.log_scale())?;
        let plain = |value: &f64| ((value * 1e6).round() / 1e6).to_string();
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("Services").x_label_formatter(&plain).y_label_formatter(&plain);
        mesh.y_labels(8).label_style(("sans-serif", 14)).max_light_lines(0).draw()?;
        for ((proxy, colour), line) in Proxy::ALL.into_iter().zip(COLOURS).zip(lines) {
            if !line.is_empty() {
                let style = colour.filled().stroke_width(2);
                let drawn = chart.draw_series(LineSeries::new(line, style).point_size(3))?;
                drawn.label(proxy.to_string());
                drawn.legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
            }
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 14));
        legend.background_style(WHITE.mix(0.8)).draw()?;
    }
    Ok(page.present()?)
}
