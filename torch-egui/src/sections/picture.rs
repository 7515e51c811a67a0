//! Turns a tensor's elements into an image.

use std::ops::RangeInclusive;

use egui::{Color32, ColorImage};

use crate::chart::MAGENTA;

/// Every GPU takes a texture of this size.
const MAX_SIDE: usize = 1024;
/// From the least value to the greatest. Each is lighter than the one before.
const SCALE: [Color32; 4] = [
    Color32::from_rgb(16, 20, 60),
    Color32::from_rgb(30, 100, 160),
    Color32::from_rgb(80, 190, 150),
    Color32::from_rgb(250, 240, 150),
];

/// Where the pixels of a tensor's pictures lie among its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Planes {
    pub(super) count: usize,
    /// Width and height.
    pub(super) size: [usize; 2],
    channels: Channels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Channels {
    One,
    /// Red, green and blue, each as a whole plane.
    First,
    /// Three or four for each pixel. A fourth is not drawn.
    Last(usize),
}

impl Planes {
    /// The last two dimensions are a picture, in colour if three or four channels come before or after them.
    pub(super) fn of(shape: &[usize]) -> Self {
        let sizes: Vec<_> = shape.iter().copied().filter(|&size| size != 1).collect();
        let (outer, size, channels) = match sizes[..] {
            [ref outer @ .., height @ (5..), width, channels @ (3 | 4)] => {
                (outer, [width, height], Channels::Last(channels))
            }
            [ref outer @ .., 3, height, width] => (outer, [width, height], Channels::First),
            [ref outer @ .., height, width] => (outer, [width, height], Channels::One),
            _ => (&[][..], [sizes.iter().product(), 1], Channels::One),
        };
        Self { count: outer.iter().product(), size, channels }
    }

    /// The positions of a pixel's elements.
    pub(super) fn elements(
        &self,
        plane: usize,
        [x, y]: [usize; 2],
    ) -> impl Iterator<Item = usize> + use<> {
        let (area, pixel) = (self.size[0] * self.size[1], y * self.size[0] + x);
        let (first, step, count) = match self.channels {
            Channels::One => (plane * area + pixel, 1, 1),
            Channels::First => (3 * plane * area + pixel, area, 3),
            Channels::Last(count) => (count * (plane * area + pixel), 1, count),
        };
        (0..count).map(move |channel| first + channel * step)
    }

    /// One picture of `values`, whose finite ones lie in `range`. Colours that lie from 0 to 1 are drawn as they are.
    pub(super) fn draw(
        &self,
        values: &[f64],
        plane: usize,
        range: RangeInclusive<f64>,
    ) -> ColorImage {
        let is_colour = self.channels != Channels::One;
        let (least, most) = match range.into_inner() {
            (least, most) if is_colour && least >= 0.0 && most <= 1.0 => (0.0, 1.0),
            bounds => bounds,
        };
        let share = |at: usize| {
            if most > least { ((values[at] - least) / (most - least)) as f32 } else { 0.0 }
        };
        let pixel = |place| {
            let mut elements = self.elements(plane, place);
            if !self.elements(plane, place).all(|at| values[at].is_finite()) {
                return MAGENTA;
            }
            let [first, green, blue] = [(); 3].map(|()| elements.next().map_or(0.0, share));
            if !is_colour {
                return on_scale(first);
            }
            let [red, green, blue] = [first, green, blue].map(|it| (it * 255.0).round() as u8);
            Color32::from_rgb(red, green, blue)
        };
        let [xs, ys] = self.size.map(|side| (0..side).step_by(side.div_ceil(MAX_SIDE).max(1)));
        let pixels = ys.clone().flat_map(|y| xs.clone().map(move |x| [x, y])).map(pixel).collect();
        ColorImage::new([xs.len(), ys.len()], pixels)
    }
}

fn on_scale(share: f32) -> Color32 {
    let place = share * (SCALE.len() - 1) as f32;
    let below = (place as usize).min(SCALE.len() - 2);
    SCALE[below].lerp_to_gamma(SCALE[below + 1], place - below as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn channels_may_come_first_or_last_and_other_dimensions_count_pictures() {
        let second_pixel = |shape: &[usize]| {
            let planes = Planes::of(shape);
            (
                planes.count,
                planes.size,
                planes.elements(planes.count - 1, [1, 0]).collect::<Vec<_>>(),
            )
        };
        assert_eq!(second_pixel(&[1, 3, 5, 6]), (1, [6, 5], vec![1, 31, 61]));
        assert_eq!(second_pixel(&[2, 5, 6, 4]), (2, [6, 5], vec![124, 125, 126, 127]));
        assert_eq!(second_pixel(&[7, 5, 6]), (7, [6, 5], vec![181]));
        assert_eq!(second_pixel(&[9]), (1, [9, 1], vec![1]));
    }

    #[test]
    fn values_span_the_scale_and_those_that_are_not_finite_stand_out() {
        let image = Planes::of(&[2, 2]).draw(&[-4.0, 2.0, f64::NAN, f64::INFINITY], 0, -4.0..=2.0);
        assert_eq!(image.pixels(), [SCALE[0], SCALE[3], MAGENTA, MAGENTA]);
        let colours =
            Planes::of(&[3, 2, 2]).draw(&[[0.2; 4], [0.4; 4], [0.6; 4]].concat(), 0, 0.2..=0.6);
        assert_eq!(colours.pixels()[3], Color32::from_rgb(51, 102, 153));
        assert_eq!(Planes::of(&[5000]).draw(&[0.0; 5000], 0, 0.0..=0.0).resolution(), [1000, 1]);
    }
}
