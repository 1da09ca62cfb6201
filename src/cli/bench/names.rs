//! Generates the lock and item names of a run, and selects the names for each call.

use std::{cell::Cell, fmt, fmt::Write, str::FromStr};

use rand_distr::{Distribution, Zipf};

/// The distribution of callers over locks or items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemDistribution {
    /// Each call selects at random from this number of names.
    Count(usize),
    /// Each caller has its own names.
    Each,
    /// Each call uses new names.
    New,
}

impl FromStr for ItemDistribution {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "each" => Ok(Self::Each),
            "new" => Ok(Self::New),
            count => match count.parse() {
                Ok(count @ 1..) => Ok(Self::Count(count)),
                _ => Err("expected `each`, `new`, or a number from 1".into()),
            },
        }
    }
}

impl fmt::Display for ItemDistribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Each => f.write_str("each"),
            Self::New => f.write_str("new"),
        }
    }
}

/// The length and character set of generated names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NameStyle {
    /// About 20 ASCII characters
    Plain,
    /// About 200 ASCII characters
    Long,
    /// Chinese, Cyrillic, an emoji, a space and a slash
    Unicode,
}

/// The names of one run. Each name is the run's random prefix followed by an index.
#[derive(Debug)]
pub struct Names {
    pub prefix: String,
    items: ItemDistribution,
    callers: usize,
    width: usize,
    next_index: Cell<usize>,
    /// If set, it replaces the uniform selection of [`ItemDistribution::Count`].
    zipf: Option<Zipf<f64>>,
}

impl Names {
    /// `width` is the number of names in one call.
    pub fn new(style: NameStyle, items: ItemDistribution, callers: usize, width: usize) -> Self {
        let padding = match style {
            NameStyle::Plain => String::new(),
            NameStyle::Long => "long-".repeat(36),
            NameStyle::Unicode => "库存/склад 🎫-".into(),
        };
        let prefix = format!("bench-{:012x}-{padding}", rand::random::<u64>() >> 16);
        Self { prefix, items, callers, width, next_index: Cell::new(0), zipf: None }
    }

    /// Selects index `i` with a probability proportional to `1 / (i + 1)^exponent`. Has no effect if there
    /// are no reusable names, or if `exponent` is negative.
    pub fn with_zipf(self, exponent: f64) -> Self {
        Self { zipf: Zipf::new(self.count() as f64, exponent).ok(), ..self }
    }

    /// Wraps the prefix in a hash tag, because the items of a cart must share a Redis Cluster slot.
    pub fn with_hash_tag(self) -> Self {
        Self { prefix: format!("{{{}}}", self.prefix), ..self }
    }

    /// The number of reusable names, which is 0 for [`ItemDistribution::New`].
    pub fn count(&self) -> usize {
        match self.items {
            ItemDistribution::Count(count) => count,
            ItemDistribution::Each => self.callers * self.width,
            ItemDistribution::New => 0,
        }
    }

    /// Selects the name indexes for the next call of `caller_index`.
    pub fn select_indexes(&self, caller_index: usize) -> impl Iterator<Item = usize> + use<> {
        let (first, modulus) = match self.items {
            ItemDistribution::Count(count) => match &self.zipf {
                Some(zipf) => (zipf.sample(&mut rand::rng()) as usize - 1, count),
                None => (rand::random_range(..count), count),
            },
            ItemDistribution::Each => (caller_index * self.width, usize::MAX),
            ItemDistribution::New => {
                (self.next_index.replace(self.next_index.get() + self.width), usize::MAX)
            }
        };
        (first..first + self.width).map(move |index| index % modulus)
    }

    pub fn select_index(&self, caller_index: usize) -> usize {
        self.select_indexes(caller_index).next().expect("width is at least 1")
    }

    pub fn get_name(&self, index: usize) -> String {
        let mut name = String::with_capacity(self.prefix.len() + 8);
        self.write_name(index, &mut name);
        name
    }

    /// Overwrites `name` with the name at `index`, reusing its allocation.
    pub fn write_name(&self, index: usize, name: &mut String) {
        name.clone_from(&self.prefix);
        write!(name, "{index}").expect("writing to a String cannot fail");
    }
}
