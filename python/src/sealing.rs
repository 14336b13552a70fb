//! Passes a secret through a store that others can read: X25519, then HKDF-SHA256 and ChaCha20-Poly1305.
//!
//! It does not say who made a key, so it is no defence against someone who can alter the store.

use parking_lot::Mutex;
use pyo3::prelude::*;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce};
use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::error::Unspecified;
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::SystemRandom;

/// One side of one exchange, which seals or opens one message.
#[pyclass(frozen, module = "conga._native")]
pub struct KeyExchange {
    private: Mutex<Option<EphemeralPrivateKey>>,
    #[pyo3(get)]
    public: Vec<u8>,
}

impl KeyExchange {
    /// The key is used once, so its nonce can be fixed.
    fn agree(&self, theirs: &[u8]) -> Result<(LessSafeKey, Nonce), Unspecified> {
        let (private, mut both) = (self.private.lock().take().ok_or(Unspecified)?, [&self.public[..], theirs]);
        both.sort();
        let key = agree_ephemeral(private, &UnparsedPublicKey::new(&X25519, theirs), |secret| {
            Salt::new(HKDF_SHA256, b"conga invitation")
                .extract(secret)
                .expand(&both, &CHACHA20_POLY1305)
                .map(Into::into)
        });
        Ok((LessSafeKey::new(key??), Nonce::assume_unique_for_key([0; 12])))
    }
}

fn failed(_: Unspecified) -> PyErr {
    crate::raised("the exchange of the job's key failed: was the store altered?")
}

#[pymethods]
impl KeyExchange {
    #[new]
    fn new() -> PyResult<Self> {
        let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).map_err(failed)?;
        Ok(Self {
            public: private.compute_public_key().map_err(failed)?.as_ref().into(),
            private: Some(private).into(),
        })
    }

    fn seal(&self, theirs: &[u8], message: &[u8]) -> PyResult<Vec<u8>> {
        let ((key, nonce), mut sealed) = (self.agree(theirs).map_err(failed)?, message.to_vec());
        key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).map_err(failed).map(|()| sealed)
    }

    fn open(&self, theirs: &[u8], sealed: &[u8]) -> PyResult<Vec<u8>> {
        let (key, nonce) = self.agree(theirs).map_err(failed)?;
        Ok(key.open_in_place(nonce, Aad::empty(), &mut sealed.to_vec()).map_err(failed)?.to_vec())
    }
}
