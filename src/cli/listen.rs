//! `--listen`, for `watch` and `run`.

use super::attach::untouched;
use super::capture_folder::CaptureFolder;
use super::terminal::tell;
use crate::recording::Writer;
use crate::serve::Listener;
use anyhow::{Result, anyhow};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Once;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Serve /metrics and /debug/pprof/heap on this port of 127.0.0.1, or at an address such as 0.0.0.0:9464
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = address)]
    listen: Option<SocketAddr>,
}

/// Does nothing without `--listen`.
pub struct Listening {
    listener: Option<Listener>,
    announcement: Once,
}

impl Arguments {
    pub fn is_given(&self) -> bool {
        self.listen.is_some()
    }

    /// Starts threads.
    pub fn bind(&self) -> Result<Listening> {
        let listener = self.listen.map(|address| Listener::bind(address).map_err(|error| explain(address, &error)));
        Ok(Listening { listener: listener.transpose()?, announcement: Once::new() })
    }

    /// Fails where `bind` would, but leaves no thread or socket for a fork to inherit.
    pub fn check(&self) -> Result<()> {
        let Some(address) = self.listen else { return Ok(()) };
        TcpListener::bind(address).map(drop).map_err(|error| untouched(explain(address, &error)))
    }
}

impl Listening {
    /// Call it for each recording in turn.
    pub fn follow(&self, writer: &Writer, folder: &CaptureFolder) {
        let Some(listener) = &self.listener else { return };
        listener.follow(writer, &folder.own_packages);
        let announce = || tell(&format!("Serving http://{}/metrics and /debug/pprof/heap.", listener.address));
        self.announcement.call_once(announce);
    }
}

fn explain(address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let (cause, remedy) = match error.kind() {
        ErrorKind::AddrInUse => ("the port is in use".into(), "Give --listen another port, or 0 for any free one."),
        ErrorKind::AddrNotAvailable => ("this machine has no such address".into(), "Give --listen only a port."),
        ErrorKind::PermissionDenied if address.port() < 1024 => {
            ("a port below 1024 needs a privilege".into(), "Give --listen a higher one, such as 9464.")
        }
        _ => (error.to_string(), "Give --listen another address, or leave it out."),
    };
    anyhow!("cannot listen on {address}: {cause}\n{remedy}")
}

/// `:9464` is refused: to some it means every interface, and to others the default.
fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let on_loopback = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    let address = on_loopback.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| "give a port such as 9464, or an IP address with one, such as 0.0.0.0:9464 or [::1]:9464")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_is_spelt_out_leaves_the_machine() {
        let parsed = ["9464", "localhost:9464", "0.0.0.0:1", "[::1]:2"].map(|text| address(text).unwrap().to_string());
        assert_eq!(parsed, ["127.0.0.1:9464", "127.0.0.1:9464", "0.0.0.0:1", "[::1]:2"]);
        assert!(["", ":9464", "65536", "0.0.0.0", "example.org:80"].iter().all(|text| address(text).is_err()));
    }
}
