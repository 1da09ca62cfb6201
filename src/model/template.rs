//! Text in which `{id}` stands for a part that varies.

use std::{fmt, str::FromStr};

const ID: &str = "{id}";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template {
    before: String,
    /// `None` for a constant.
    after: Option<String>,
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(ID) {
            None if text.is_empty() => Err("it is empty".into()),
            None if text.to_lowercase().replace(' ', "").contains(ID) => {
                Err(format!("write {ID} in lower case, with no spaces, in {text:?}"))
            }
            None => Ok(Self { before: text.into(), after: None }),
            Some((_, after)) if after.contains(ID) => Err(format!("{ID} stands more than once in {text:?}")),
            Some((before, after)) => Ok(Self { before: before.into(), after: Some(after.into()) }),
        }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fill(ID))
    }
}

impl Template {
    pub fn has_id(&self) -> bool {
        self.after.is_some()
    }

    pub fn fill(&self, id: &str) -> String {
        match &self.after {
            Some(after) => [&self.before, id, after].concat(),
            None => self.before.clone(),
        }
    }

    /// The id that fills this template to give `text`: empty for a constant, and never empty otherwise.
    pub fn id_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = text.strip_prefix(&self.before)?;
        match &self.after {
            Some(after) => rest.strip_suffix(after).filter(|id| !id.is_empty()),
            None => rest.is_empty().then_some(rest),
        }
    }

    /// Whether this template matches every text that `other` matches.
    pub fn is_superset_of(&self, other: &Self) -> bool {
        // No command-line argument contains NUL, so only `{id}` can match it.
        self.id_in(&other.fill("\0")).is_some()
    }

    /// The text before `{id}`, or all of a constant.
    pub fn prefix(&self) -> &str {
        &self.before
    }
}
