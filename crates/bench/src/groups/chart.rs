//! The chart of bandwidth by size.

use anyhow::Result;
use plotters::prelude::*;

use crate::harness::size_name;

/// A name, and points of size in bytes and speed in GB/s.
pub type Curve = (&'static str, Vec<(f64, f64)>);

/// Two greys for the peers, then two colours for cuheap.
const COLOURS: [RGBColor; 4] = [
    RGBColor(70, 70, 70),
    RGBColor(170, 170, 170),
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
];

/// The sizes shown, as powers of two. Smaller copies are all latency.
const POWERS: std::ops::Range<f64> = 12.0..32.0;

/// An SVG document of two titled panels on one scale.
pub fn bandwidth(panels: [(&str, [Curve; 4]); 2]) -> Result<String> {
    let points = panels
        .iter()
        .flat_map(|(_, curves)| curves)
        .flat_map(|(_, points)| points);
    let top = points.map(|&(_, speed)| speed).fold(1.0, f64::max) * 1.1;
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (1000, 400)).into_drawing_area();
        root.fill(&WHITE)?;
        for (area, (title, curves)) in root.split_evenly((1, 2)).iter().zip(panels) {
            let mut chart = ChartBuilder::on(area)
                .caption(title, ("sans-serif", 20))
                .margin(10)
                .margin_right(25)
                .x_label_area_size(30)
                .y_label_area_size(50)
                .build_cartesian_2d(POWERS, 0.0..top)?;
            chart
                .configure_mesh()
                .x_labels(11)
                .x_label_formatter(&|power| size_name(power.exp2() as usize))
                .y_label_formatter(&|speed| format!("{speed:.0}"))
                .y_desc("GB/s")
                .max_light_lines(0)
                .bold_line_style(BLACK.mix(0.1))
                .draw()?;
            for ((name, points), colour) in curves.into_iter().zip(COLOURS) {
                let style = colour.stroke_width(2);
                let points = points.into_iter().map(|(size, speed)| (size.log2(), speed));
                let line = LineSeries::new(points.filter(|point| point.0 >= POWERS.start), style);
                let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
                chart.draw_series(line)?.label(name).legend(key);
            }
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperLeft)
                .background_style(WHITE)
                .draw()?;
        }
    }
    Ok(svg)
}
