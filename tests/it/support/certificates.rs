//! A temporary CA, with a server certificate and a client certificate.

use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::servers::{Sandbox, TlsFiles};

/// Paths of PEM files. The certificates are valid for `localhost` and `127.0.0.1`.
pub struct Certificates {
    pub ca: PathBuf,
    pub server_cert: PathBuf,
    pub server_key: PathBuf,
    pub client_cert: PathBuf,
    pub client_key: PathBuf,
    _sandbox: Sandbox,
}

impl Certificates {
    pub fn new() -> Self {
        let sandbox = Sandbox::new("certificates").unwrap();
        let build_params = |name: &str| {
            let mut params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let mut authority = build_params("test CA");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let [(server_cert, server_key), (client_cert, client_key)] = ["server", "client"].map(|name| {
            let key = KeyPair::generate().unwrap();
            let certificate = build_params(name).signed_by(&key, &authority).unwrap();
            (
                sandbox.write(&format!("{name}.pem"), certificate.pem()).unwrap(),
                sandbox.write(&format!("{name}.key"), key.serialize_pem()).unwrap(),
            )
        });
        let ca = sandbox.write("ca.pem", authority.pem()).unwrap();
        Self { ca, server_cert, server_key, client_cert, client_key, _sandbox: sandbox }
    }

    /// The files for a server that requires no client certificate.
    pub fn get_server_tls_files(&self) -> TlsFiles {
        TlsFiles { certificate: self.server_cert.clone(), key: self.server_key.clone(), client_ca: None }
    }

    /// The files for a server that requires a client certificate signed by this CA.
    pub fn get_mutual_tls_files(&self) -> TlsFiles {
        TlsFiles { client_ca: Some(self.ca.clone()), ..self.get_server_tls_files() }
    }
}
