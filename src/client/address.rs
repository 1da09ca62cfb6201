//! Parses the address of a sidecar.

use std::{fmt, path::PathBuf, str::FromStr};

use http::uri::Authority;

use crate::endpoint::{HostPort, strip_scheme, strip_unix_scheme};

/// A sidecar's address: `HOST:PORT`, `http://HOST:PORT`, `https://HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp { authority: Authority, https: bool },
    Unix(PathBuf),
}

impl Address {
    /// The `:authority` or `Host` of requests to this address.
    pub fn authority(&self) -> Authority {
        match self {
            Self::Tcp { authority, .. } => authority.clone(),
            Self::Unix(_) => Authority::from_static("localhost"),
        }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED_FORMATS: &str = "expected HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix:PATH";
        let text = text.trim();
        if let Some(path) = strip_unix_scheme(text) {
            return if path.is_empty() { Err(EXPECTED_FORMATS) } else { Ok(Self::Unix(path.into())) };
        }
        let after_https = strip_scheme(text, "https://");
        let host_port = after_https.or(strip_scheme(text, "http://")).unwrap_or(text).trim_end_matches('/');
        let authority = HostPort::parse(host_port, None).and_then(|address| address.to_string().parse().ok());
        Ok(Self::Tcp { authority: authority.ok_or(EXPECTED_FORMATS)?, https: after_https.is_some() })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { authority, https: true } => write!(f, "https://{authority}"),
            Self::Tcp { authority, .. } => write!(f, "{authority}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documented_formats_are_parsed() {
        for (text, expected) in [
            (" localhost:7600 ", "localhost:7600"),
            ("http://[::1]:7600/", "[::1]:7600"),
            ("HTTPS://locks.example:443", "https://locks.example:443"),
            ("unix:///run/l.sock", "unix:/run/l.sock"),
            ("unix:l.sock", "unix:l.sock"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn other_formats_are_rejected() {
        for text in ["", "localhost", ":7600", "unix:", "ftp://a:1", "a:1/path", "a:70000", "me@a:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
