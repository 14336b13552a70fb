//! `conga::remote!`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Generics, Result, Token, Type, TypePath};

pub struct Declaration {
    generics: Generics,
    actor: TypePath,
    messages: Punctuated<Type, Token![,]>,
}

impl Parse for Declaration {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let generics =
            if input.parse::<Option<Token![impl]>>()?.is_some() { input.parse()? } else { Generics::default() };
        let actor = input.parse()?;
        input.parse::<Token![:]>()?;
        Ok(Self { generics, actor, messages: Punctuated::parse_terminated(input)? })
    }
}

pub fn expand(Declaration { generics, actor, messages }: Declaration) -> TokenStream {
    let name = actor.path.segments.last().map(|segment| segment.ident.to_string());
    let messages: Vec<_> = messages.iter().collect();
    quote! {
        impl #generics ::conga::RemoteActor for #actor {
            const NAME: &'static str = #name;
            const TAKES_TELLS: bool = false #(|| ::core::mem::size_of::<<#messages as ::conga::Message>::Reply>() == 0)*;

            fn dispatch(&mut self, letter: ::conga::__private::Letter, context: &mut ::conga::actix::Context<Self>) {
                #(if letter.fingerprint() == <#messages as ::conga::Message>::fingerprint() {
                    return ::conga::__private::handle::<Self, #messages>(self, letter, context);
                })*
                ::conga::__private::refuse_unknown(letter);
            }
        }

        impl #generics ::conga::actix::Handler<::conga::__private::Inbox> for #actor {
            type Result = ();

            fn handle(&mut self, inbox: ::conga::__private::Inbox, context: &mut ::conga::actix::Context<Self>) {
                ::conga::actix::AsyncContext::spawn(context, inbox);
            }
        }

        #(impl #generics ::conga::Accepts<#messages> for #actor {})*
    }
}
