//! Parses `HOST:PORT` and `unix:PATH`, for every flag that takes an address.

use std::fmt;

use http::uri::Authority;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// A name or an IP address. An IPv6 address has no brackets.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// Parses the address of a server. Without a `default_port`, `text` must have a port. Port 0 is invalid.
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        Self::parse_allowing_port_zero(text, default_port).filter(|address| address.port > 0)
    }

    /// Parses the address of a listener, for which port 0 selects a free port.
    pub fn parse_allowing_port_zero(text: &str, default_port: Option<u16>) -> Option<Self> {
        let authority: Authority = text.trim().parse().ok().filter(|_| !text.contains('@'))?;
        let port = if authority.as_str() == authority.host() { default_port } else { authority.port_u16() }?;
        let host = authority.host().trim_matches(['[', ']']);
        (!host.is_empty()).then(|| Self { host: host.into(), port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Returns the rest of `text` if it starts with `scheme` in any letter case.
pub fn strip_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (prefix, rest) = text.split_at_checked(scheme.len())?;
    prefix.eq_ignore_ascii_case(scheme).then_some(rest)
}

/// Returns the path of `unix:PATH` or `unix://PATH`, which may be empty.
pub fn strip_unix_scheme(text: &str) -> Option<&str> {
    strip_scheme(text, "unix:").map(|path| path.trim_prefix("//"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_port_round_trips_and_applies_default_port() {
        for (text, host, expected) in
            [(" zk1 ", "zk1", "zk1:2181"), ("zk1:7", "zk1", "zk1:7"), ("[::1]", "::1", "[::1]:2181")]
        {
            let address = HostPort::parse(text, Some(2181)).unwrap();
            assert_eq!((address.host.as_str(), address.to_string().as_str()), (host, expected));
        }
    }

    #[test]
    fn invalid_host_port_is_rejected() {
        for text in ["", ":1", "a:", "a:0", "a:70000", "a:x", "user@a:1", "a:1/path", "::1"] {
            assert_eq!(HostPort::parse(text, Some(2181)), None, "{text:?}");
        }
        assert_eq!(HostPort::parse("a", None), None);
        assert_eq!(HostPort::parse_allowing_port_zero("a:0", None).unwrap().port, 0);
    }
}
