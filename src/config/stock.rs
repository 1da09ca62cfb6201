//! Stock settings: the key prefix, the item lock, record retention and the sale log.

use std::{str::FromStr, time::Duration};

use super::{parse_duration, validate_name};
use crate::model::Template;

/// Values that read as a switch, but would name one global lock.
const SWITCH_VALUES: [&str; 20] = [
    "0", "1", "auto", "default", "disable", "disabled", "enable", "enabled", "false", "n", "never", "nil",
    "no", "nothing", "null", "off", "on", "true", "y", "yes",
];

/// The template of an item's lock name, or `None` if writes acquire no lock.
#[derive(Clone, Debug)]
pub struct StockLock(pub Option<Template>);

impl FromStr for StockLock {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lowercase = validate_name(text)?.to_lowercase();
        if lowercase == "none" {
            return Ok(Self(None));
        }
        let template: Template = text.parse()?;
        let remedy = if SWITCH_VALUES.contains(&&*lowercase) {
            "use none to disable the lock, stock:{id} for a lock per item, or a descriptive name such as all-stock"
        } else if !template.has_id() && text.contains('{') && text.contains('}') {
            "the only placeholder is {id}"
        } else {
            return Ok(Self(Some(template)));
        };
        Err(format!("{text:?} would name one lock for all items; {remedy}"))
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Stock")]
pub struct StockConfig {
    /// The prefix of counter keys in Redis: an item's key is this prefix followed by its id
    #[arg(long, env = "LOCKUSHER_STOCK_KEY_PREFIX", value_name = "PREFIX", default_value = "stock:",
          value_parser = |text: &str| validate_name(text).map(String::from))]
    pub stock_key_prefix: String,

    /// The lock that writes acquire. {id} is replaced by the item id, a constant is one lock for all items,
    /// and none disables locking
    #[arg(long, env = "LOCKUSHER_STOCK_LOCK", value_name = "NAME", default_value = "stock:{id}")]
    pub stock_lock: StockLock,

    /// The minimum retention of a request id, which is the window for idempotent retries and refunds
    #[arg(long, env = "LOCKUSHER_REQUEST_ID_TTL", value_name = "DURATION", default_value = "24h",
          value_parser = parse_request_id_ttl)]
    pub request_id_ttl: Duration,

    /// Create the sale log, a Redis Stream of every change. Once it exists, every sidecar appends to it
    #[arg(long, env = "LOCKUSHER_STOCK_LOG", value_parser = clap::builder::BoolishValueParser::new())]
    pub stock_log: bool,

    /// Reject sales, reservations, updates, adjustments, restocks, sets and deletes while the sale log has
    /// this many unacknowledged entries. Confirmations, cancellations, refunds and expiry continue
    #[arg(long, env = "LOCKUSHER_STOCK_LOG_LIMIT", value_name = "N", default_value = "1000000",
          value_parser = clap::value_parser!(u32).range(1..))]
    pub stock_log_limit: u32,
}

fn parse_request_id_ttl(text: &str) -> Result<Duration, String> {
    let ttl = parse_duration(text)?;
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3650 * 24 * 60 * 60);
    allowed.contains(&ttl).then_some(ttl).ok_or_else(|| "must be from 1s to 3650d".into())
}
