//! Who a client is, from the text that a proxy or a socket gives.

use ipnet::{IpNet, Ipv6Net};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

/// One client: an IPv4 address, an IPv6 network, or all that is no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    V4(Ipv4Addr),
    V6(Ipv6Net),
    Unknown,
}

impl Address {
    pub fn parse(text: &[u8], ipv6_subnet: u8) -> Self {
        Self::of(parse_bytes(text), ipv6_subnet)
    }

    #[inline]
    pub fn of(ip: Option<IpAddr>, ipv6_subnet: u8) -> Self {
        match ip.map(unwrap_ipv4) {
            Some(IpAddr::V4(ip)) => Self::V4(ip),
            Some(IpAddr::V6(ip)) => {
                Ipv6Net::new(ip, ipv6_subnet).map_or(Self::Unknown, |net| Self::V6(net.trunc()))
            }
            None => Self::Unknown,
        }
    }

    /// Reads what [`Address::write`] wrote.
    pub fn from_stored(text: &str) -> Self {
        text.parse().map(Self::V4).or_else(|_| text.parse().map(Self::V6)).unwrap_or(Self::Unknown)
    }

    /// The stored form.
    pub fn write(&self, out: &mut impl Write) -> std::io::Result<()> {
        match self {
            // `Display` for Ipv4Addr costs more than all the rest of a check.
            Self::V4(ip) => ip.octets().iter().enumerate().try_for_each(|(place, octet)| {
                out.write_all(if place == 0 { b"" } else { b"." })?;
                out.write_all(itoa::Buffer::new().format(*octet).as_bytes())
            }),
            Self::V6(net) => write!(out, "{net}"),
            Self::Unknown => out.write_all(b"unknown"),
        }
    }

    /// The address that stands for the whole client: for IPv6, the first of its network.
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::V4(ip) => Some(IpAddr::V4(*ip)),
            Self::V6(net) => Some(IpAddr::V6(net.network())),
            Self::Unknown => None,
        }
    }
}

/// The IPv4 client behind a translator or a tunnel. Their IPv6 network is shared by strangers, or is the client's
/// to vary.
pub fn unwrap_ipv4(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = ip else { return ip };
    let bits = v6.to_bits();
    let inner = match v6.segments() {
        // NAT64, RFC 6052.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => bits,
        // IPv4-compatible, which leaves out `::` and `::1`.
        [0, 0, 0, 0, 0, 0, ..] if bits > 1 => bits,
        // Teredo ends with the address, inverted.
        [0x2001, 0, ..] => !bits,
        // 6to4.
        [0x2002, ..] => bits >> 80,
        _ => return ip,
    };
    Ipv4Addr::from_bits(inner as u32).into()
}

#[inline]
pub fn parse_bytes(text: &[u8]) -> Option<IpAddr> {
    str::from_utf8(text).ok().and_then(parse_ip)
}

/// Drops spaces, quotes, a port, brackets and a zone. An IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    if let Ok(ip) = text.parse() {
        return Some(IpAddr::V4(ip));
    }
    let text = text.trim().trim_matches('"');
    let host = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']')?.0,
        None => text,
    };
    let host = host.split_once('%').map_or(host, |(host, _zone)| host);
    let with_port =
        || host.trim_start_matches("::ffff:").parse().map(|socket: SocketAddrV4| (*socket.ip()).into());
    host.parse::<IpAddr>().or_else(|_| with_port()).ok().map(|ip| ip.to_canonical())
}

/// A range such as `10.0.0.0/8`, or one address.
pub fn parse_range(text: &str) -> Option<IpNet> {
    let range = text.trim().parse::<IpNet>().ok().or_else(|| parse_ip(text).map(IpNet::from))?;
    match range.addr().to_canonical() {
        IpAddr::V4(ip) if range.addr().is_ipv6() => {
            IpNet::new(ip.into(), range.prefix_len().checked_sub(96)?).ok()
        }
        _ => Some(range),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;
    use std::net::Ipv6Addr;

    fn stored(text: &str) -> String {
        let mut out = Vec::new();
        Address::parse(text.as_bytes(), 56).write(&mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn what_is_no_address_is_one_client() {
        for text in ["", "junk1", "1.2.3", "1.2.3.256", "01.2.3.4", "[::1", "1.2.3.4/8", "1.2.3.4:x"] {
            assert_eq!(stored(text), "unknown", "{text}");
        }
    }

    #[test]
    fn only_translated_and_tunnelled_addresses_are_their_ipv4_client() {
        for (text, client) in [
            ("64:ff9b::c000:201", "192.0.2.1"),
            ("::1.2.3.4", "1.2.3.4"),
            ("2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45"),
            ("2002:c000:204:1::9", "192.0.2.4"),
            ("::", "::/56"),
            ("::1", "::/56"),
            ("64:ff9b:1::c000:201", "64:ff9b:1::/56"),
            ("2001:db8::5efe:192.0.2.1", "2001:db8::/56"),
        ] {
            assert_eq!(stored(text), client, "{text}");
        }
    }

    #[test]
    fn a_mapped_range_is_ipv4() {
        assert_eq!(parse_range("::ffff:10.0.0.0/104"), parse_range(" 10.0.0.0/8 "));
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn every_form_of_an_ipv4_address_is_one_client(ip: Ipv4Addr, port: u16) {
            let mapped = ip.to_ipv6_mapped();
            for text in [
                format!(" {ip}\t"),
                format!("{ip}:{port}"),
                format!("\"{ip}\""),
                format!("{mapped}"),
                format!("{mapped}:{port}"),
                format!("[{mapped}]:{port}"),
            ] {
                prop_assert_eq!(stored(&text), ip.to_string());
            }
        }

        #[test]
        fn every_address_of_an_ipv6_network_is_one_client(network in 1..1u128 << 56, host in 0..1u128 << 72) {
            let ip = Ipv6Addr::from(network << 72 | host);
            prop_assume!(unwrap_ipv4(ip.into()) == ip);
            for text in [format!("{ip}").to_uppercase(), format!("[{ip}]:443"), format!("{ip}%eth0")] {
                prop_assert_eq!(stored(&text), format!("{}/56", Ipv6Addr::from(network << 72)));
            }
        }

        #[test]
        fn no_text_adds_to_the_alphabet_of_addresses(text in "[\\[\\]0-9a-f:.%/{} \"é]{0,24}") {
            let stored = stored(&text);
            prop_assert!(stored == "unknown" || stored.chars().all(|c| c.is_ascii_hexdigit() || ":./".contains(c)));
        }
    }
}
