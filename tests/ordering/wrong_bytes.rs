//! Small programs that must get the right bytes, though cudarc alone would not see to it.

mod boxes;
mod pinned_in_place;
mod references;
mod slices;
