//! The programs in examples/, built by their build scripts and run against real sidecars.

mod clients;
mod programs;
mod scripts;
