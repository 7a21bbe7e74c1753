// scripts/bundle-page.mjs writes this module into dist/, from the source in page/.
export declare const script: string;
