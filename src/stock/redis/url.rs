//! Parses `--redis`. No error quotes the URL, which may contain a password.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::config::HostPort;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Plain,
    /// With the name under which the Sentinels know the primary.
    Sentinel(String),
    Cluster,
}

#[derive(Clone)]
pub struct RedisUrl {
    pub topology: Topology,
    pub tls: bool,
    /// Never empty.
    pub seeds: Vec<HostPort>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: u16,
}

const FORMS: &str = "write redis://HOST:PORT[/DB], redis+sentinel://HOST:PORT[,...]/NAME[/DB] or \
                     redis+cluster://HOST:PORT[,...], with rediss for TLS";

/// Each message continues a sentence that starts with `--redis`.
#[derive(Debug, thiserror::Error)]
pub enum UrlError {
    #[error("takes no options after ? or #; {FORMS}")]
    Options,
    #[error("lacks the primary's NAME; {FORMS}")]
    MissingPrimaryName,
    #[error("has an unknown scheme; {FORMS}")]
    UnknownScheme,
    #[error("has a server that is not HOST:PORT; {FORMS}")]
    InvalidServer,
    #[error("has a DB that is not a number; {FORMS}")]
    InvalidDatabase,
    #[error("names several servers, but neither Sentinel nor Cluster; {FORMS}")]
    SeveralServers,
    #[error("names a database, but Redis Cluster has only 0")]
    ClusterDatabase,
    #[error("has a % escape that is not UTF-8; write % as %25")]
    InvalidEscape,
}

impl RedisUrl {
    /// Identifies the database without credentials, whatever the order of the servers in the URL.
    pub fn describe_database(&self) -> String {
        let mut servers = Vec::from_iter(self.seeds.iter().map(|seed| seed.to_string().to_lowercase()));
        servers.sort_unstable();
        let primary_name = match &self.topology {
            Topology::Sentinel(name) => format!("/{name}"),
            _ => String::new(),
        };
        format!("{}{primary_name}/{}", servers.join(","), self.database)
    }
}

impl FromStr for RedisUrl {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("redis", text.trim()));
        let scheme = scheme.to_lowercase();
        let (transport, kind) = scheme.split_once(['+', '-']).unwrap_or((&scheme, ""));
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        if rest.contains(['?', '#']) {
            return Err(UrlError::Options);
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let mut path = path.split('/').filter(|segment| !segment.is_empty());

        let (topology, default_port) = match (transport, kind) {
            ("redis" | "rediss", "") => (Topology::Plain, 6379),
            ("redis" | "rediss", "cluster") => (Topology::Cluster, 6379),
            ("redis" | "rediss", "sentinel") => {
                let name = decode_component(path.next().unwrap_or(""))?;
                (Topology::Sentinel(name.ok_or(UrlError::MissingPrimaryName)?), 26379)
            }
            _ => return Err(UrlError::UnknownScheme),
        };
        let seeds: Option<Vec<_>> =
            hosts.split(',').map(|host| HostPort::parse(host, Some(default_port))).collect();
        let seeds = seeds.ok_or(UrlError::InvalidServer)?;
        let database =
            path.next().map_or(Some(0), |number| number.parse().ok()).filter(|_| path.next().is_none());
        let database = database.ok_or(UrlError::InvalidDatabase)?;
        if topology == Topology::Plain && seeds.len() > 1 {
            return Err(UrlError::SeveralServers);
        } else if topology == Topology::Cluster && database != 0 {
            return Err(UrlError::ClusterDatabase);
        }
        Ok(Self {
            topology,
            tls: transport == "rediss",
            seeds,
            user: decode_component(user)?,
            password: decode_component(password)?,
            database,
        })
    }
}

fn decode_component(text: &str) -> Result<Option<String>, UrlError> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| UrlError::InvalidEscape)?;
    Ok((!text.is_empty()).then(|| text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsing_accepts_spaces_letter_case_and_default_ports() {
        let url: RedisUrl = " REDISS+Sentinel://app:p@ss/w%3F@one, [::1]:5/shop/2/ ".parse().unwrap();
        assert_eq!((url.topology, url.tls, url.database), (Topology::Sentinel("shop".into()), true, 2));
        assert_eq!((url.user.as_deref(), url.password.as_deref()), (Some("app"), Some("p@ss/w?")));
        assert_eq!(Vec::from_iter(url.seeds.iter().map(HostPort::to_string)), ["one:26379", "[::1]:5"]);
        let bare: RedisUrl = "cache:7000".parse().unwrap();
        assert_eq!((bare.topology, bare.seeds[0].port, bare.password), (Topology::Plain, 7000, None));
    }

    #[test]
    fn invalid_url_error_omits_the_password() {
        for (url, cause) in [
            ("http://:hunter2@a", "scheme"),
            ("redis://:hunter2@a:99999", "HOST:PORT"),
            ("redis://app:hunter2", "HOST:PORT"),
            ("redis://:hunter2@a,b", "several servers"),
            ("redis://a?password=hunter2", "no options"),
            ("redis://:hunter2@a/x", "not a number"),
            ("redis+sentinel://:hunter2@a", "NAME"),
            ("redis+cluster://:hunter2@a/1", "only 0"),
            ("", "HOST:PORT"),
        ] {
            let message = url.parse::<RedisUrl>().err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{url}: {message}");
        }
    }
}
