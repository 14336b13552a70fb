//! `#[conga::main]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, ItemFn, Result};

pub fn expand(function: ItemFn) -> Result<TokenStream> {
    let ItemFn { attrs, vis, sig, block } = function;
    if sig.asyncness.is_none() || sig.inputs.len() != 1 {
        return Err(Error::new_spanned(sig, "expected `async fn main(rank: Rank)`"));
    }
    let name = &sig.ident;
    Ok(quote! {
        #(#attrs)*
        #vis fn #name() -> ::std::process::ExitCode {
            #sig #block
            ::conga::__private::main(#name)
        }
    })
}
